// A binary outcome with a latent intercept and a latent true exposure for each person.
data {
  int n, clusters;
  array[n] int cluster, y;
  vector[n] t;
  vector[clusters] w, w2;
}
parameters {
  real a;
  vector[3] b;
  real<lower=0> sigma, spread;
  real<lower=0> variance;
  vector[clusters] u, x;
}
model {
  a ~ normal(0, 5);
  b ~ normal(0, 5);
  sigma ~ normal(0, 3);
  spread ~ normal(0, 2.5);
  variance ~ gamma(1, 0.5);
  u ~ std_normal();
  x ~ normal(a, sqrt(variance));
  w ~ normal(x, sigma);
  w2 ~ normal(x, sigma);
  y ~ bernoulli_logit((b[1] + b[2] * x + spread * u)[cluster] + b[3] * t);
}
