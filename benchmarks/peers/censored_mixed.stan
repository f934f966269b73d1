// A left-censored outcome with a random intercept, and a latent value for each cluster.
data {
  int n, clusters, n_seen;  // the rows that are seen come first
  array[n] int cluster;
  matrix[n, 2] X;
  vector[n] y;
}
parameters {
  real a;
  vector[2] b;
  real<lower=0> sigma, spread;
  vector[clusters] u;
}
model {
  vector[n] eta = a + X * b + spread * u[cluster];
  a ~ normal(0, 10);
  b ~ normal(0, 5);
  sigma ~ normal(0, 5);
  spread ~ normal(0, 5);
  u ~ std_normal();
  y[:n_seen] ~ normal(eta[:n_seen], sigma);
  target += normal_lcdf(y[n_seen + 1:] | eta[n_seen + 1:], sigma);
}
