"""The models as NumPyro's users write them, with a latent value per row, under vmapped NUTS.

numpyro_models.py cost MODEL FILE.csv...   CPU seconds a fit to a smallest bulk ESS of 1,000
numpyro_models.py script FILE.csv          one Framingham analysis, to time as a whole process
"""

import sys
import time

import cost
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median

VAGUE = dist.Normal(0, 100)


def linear(y, w, z, x, **_):
    a, b = numpyro.sample("a", VAGUE.expand([2])), numpyro.sample("b", VAGUE.expand([3]))
    sd = numpyro.sample("precision", dist.Gamma(0.5, 0.5).expand([3])) ** -0.5
    exposure, seen = dist.Normal(a[0] + a[1] * z, sd[0]), ~jnp.isnan(x)
    x = jnp.where(seen, jnp.nan_to_num(x), numpyro.sample("latent", exposure))
    numpyro.factor("validated", jnp.sum(seen * exposure.log_prob(x)))
    numpyro.sample("w", dist.Normal(x, sd[1]), obs=w)
    numpyro.sample("y", dist.Normal(b[0] + b[1] * x + b[2] * z, sd[2]), obs=y)


def logistic(y, w1, w2, z, **_):
    a, b = numpyro.sample("a", VAGUE.expand([2])), numpyro.sample("b", VAGUE.expand([3]))
    sd = numpyro.sample("precision", dist.Gamma(0.5, 0.5).expand([2])) ** -0.5
    x = numpyro.sample("latent", dist.Normal(a[0] + a[1] * z, sd[0]))
    numpyro.sample("w", dist.Normal(x, sd[1]), obs=jnp.stack([w1, w2]))
    numpyro.sample("y", dist.Bernoulli(logits=b[0] + b[1] * x + b[2] * z), obs=y)


def weibull(X, log_time, event, **_):
    b, shape = (
        numpyro.sample("b", VAGUE.expand([3])),
        numpyro.sample("shape", dist.Gamma(0.01, 0.01)),
    )
    log_cumulative = X @ b + shape * log_time
    numpyro.factor("times", event * (jnp.log(shape) + log_cumulative) - jnp.exp(log_cumulative))


def kinetics(y, positive, positive_time, negative, negative_time, n_subjects, **_):
    log_median = numpyro.sample("log_median", dist.Normal(np.log([18, 4, 8]), 0.5))
    spread = numpyro.sample("spread", dist.HalfNormal(0.5).expand([3]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    weights = jnp.log(numpyro.sample("weights", dist.Dirichlet(np.array([48.0, 1, 1]))))
    peak_time = numpyro.sample("peak_time", dist.Normal(0, 2).expand([n_subjects]))
    traits = jnp.exp(
        log_median + spread * numpyro.sample("u", dist.Normal().expand([n_subjects, 3]))
    )

    def curve(subject, time):
        (peak, rise, fall), since = traits[subject - 1].T, time - peak_time[subject - 1]
        return peak * (1 + jnp.minimum(since / rise, -since / fall))

    true = weights[0] + dist.Normal(curve(positive, positive_time), sigma).log_prob(y)
    numpyro.factor("positive", jnp.logaddexp(true, weights[1] + dist.Exponential(0.25).log_prob(y)))
    true = weights[0] + jax.scipy.special.log_ndtr(-curve(negative, negative_time) / sigma)
    numpyro.factor("negative", jnp.logaddexp(true, weights[2]))


MODELS = {"linear": linear, "logistic": logistic, "weibull": weibull, "kinetics": kinetics}


def read(name, path):
    data, _ = cost.MODELS[name](pd.read_csv(path), "jags" if name == "linear" else "stan")
    return {key: np.asarray(value) for key, value in data.items()}


def batched_cost(name, paths):
    sets = [read(name, path) for path in paths]
    sizes = {key: int(value) for key, value in sets[0].items() if not value.ndim}
    stacked = {key: np.stack([each[key] for each in sets]) for key in sets[0] if key not in sizes}

    def sample(key, data):
        kernel = NUTS(
            MODELS[name],
            init_strategy=init_to_median if name == "kinetics" else numpyro.infer.init_to_feasible,
        )
        chain = MCMC(kernel, num_warmup=500, num_samples=1000, progress_bar=False)
        chain.run(key, **data, **sizes)
        kept = [
            draws
            for site, draws in chain.get_samples().items()
            if site not in ("latent", "u", "peak_time")
        ]
        return jnp.column_stack(kept)

    keys = jax.random.split(jax.random.key(0), len(sets))
    compiled = jax.jit(jax.vmap(sample)).lower(keys, stacked).compile()
    started = time.process_time()
    draws = np.asarray(compiled(keys, stacked))
    each = (time.process_time() - started) / len(sets)
    smallest = np.array([cost.ess_bulk(own[None]).min() for own in draws])
    return each * np.median(1 / 3 + 2 / 3 * cost.TARGET_ESS / smallest)


if __name__ == "__main__":
    if sys.argv[1] == "cost":
        print(batched_cost(sys.argv[2], sys.argv[3:]))
    else:
        chains = MCMC(
            NUTS(logistic),
            num_warmup=500,
            num_samples=500,
            num_chains=4,
            chain_method="sequential",
            progress_bar=False,
        )
        chains.run(jax.random.key(0), **read("logistic", sys.argv[2]))
        numpyro.diagnostics.print_summary(
            {k: v for k, v in chains.get_samples(True).items() if k != "latent"}
        )
