"""`python -m benchmarks.own_models [MODEL ...]` compares `sample_many` with NumPyro's vmapped NUTS.

Both are timed in CPU seconds a fit, with warm-up and without compilation. NumPyro's time is scaled
to a smallest bulk ESS of 1,000, and leaves out summaries. Its draws also check our posterior.
More `--draws` sharpen that check, but understate the cost of NumPyro's warm-up.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from jax import Array
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy.linalg import toeplitz

import mismeasure as mm
from mismeasure.custom.sampling import element_names
from mismeasure.engine import diagnostics

CHAINS, WARMUP, COPIES = 4, 500, 8
Data = dict[str, np.ndarray]  # with data sets on each array's first axis
Random = np.random.Generator


def schools(y: Array, sd: Array) -> None:
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfCauchy(5))
    u = numpyro.sample("u", dist.Normal().expand([8]))
    numpyro.sample("y", dist.Normal(mean + spread * u, sd), obs=y)


def schools_data(rng: Random, sets: int) -> Data:
    sd = np.tile([15.0, 10, 16, 11, 9, 11, 10, 18], (sets, 1))
    return {"y": rng.normal(rng.normal(4, 5, sd.shape), sd), "sd": sd}


def logistic_groups(y: Array, x: Array) -> None:
    b = numpyro.sample("b", dist.Normal(0, 2.5).expand([2]))
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    u = numpyro.sample("u", dist.Normal().expand([len(y), 1]))
    numpyro.sample("y", dist.Bernoulli(logits=b[0] + b[1] * x + spread * u), obs=y)


def logistic_data(rng: Random, sets: int) -> Data:
    x = rng.normal(size=(sets, 50, 10))
    noise = rng.logistic(size=x.shape)
    return {"y": 1.0 * (noise < 0.5 * x + rng.normal(-0.5, 1, (sets, 50, 1))), "x": x}


def censored_growth(y: Array, t: Array) -> None:
    b = numpyro.sample("b", dist.Normal(0, 5).expand([2]))
    spread = numpyro.sample("spread", dist.HalfNormal(2).expand([2]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    own = b + spread * numpyro.sample("u", dist.Normal().expand([len(y), 2]))
    mean = own[:, :1] + own[:, 1:] * t
    seen, unseen = dist.Normal(mean, sigma).log_prob(y), jax.scipy.special.log_ndtr(-mean / sigma)
    numpyro.factor("y", jnp.where(y > 0, seen, unseen).sum())


def growth_data(rng: Random, sets: int) -> Data:
    t = np.broadcast_to(np.linspace(-1, 1, 5), (sets, 30, 5))
    mean = rng.normal(1, 0.8, (sets, 30, 1)) + rng.normal(-1, 0.6, (sets, 30, 1)) * t
    return {"y": np.maximum(rng.normal(mean, 0.8), 0), "t": t}


def collinear(y: Array, x: Array) -> None:
    b = numpyro.sample("b", dist.Normal(0, 2).expand([x.shape[1]]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(x @ b, sigma), obs=y)


def collinear_data(rng: Random, sets: int) -> Data:
    """Neighbouring predictors have a correlation of 0.95."""
    x = rng.multivariate_normal(np.zeros(40), toeplitz(0.95 ** np.arange(40)), (sets, 120))
    return {"y": rng.normal(x @ rng.normal(0, 0.5, 40)), "x": x}


def many_counts(y: Array, x: Array) -> None:
    b = numpyro.sample("b", dist.Normal(0, 2).expand([2]))
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    u = numpyro.sample("u", dist.Normal().expand([len(y)]))
    numpyro.sample("y", dist.Poisson(jnp.exp(b[0] + b[1] * x + spread * u)), obs=y)


def counts_data(rng: Random, sets: int) -> Data:
    x = rng.normal(size=(sets, 1000))
    return {"y": 1.0 * rng.poisson(np.exp(rng.normal(1 + 0.3 * x, 0.5))), "x": x}


def faulty_assay(y: Array, t: Array) -> None:
    """Each reading is a censored normal, an exponential false positive or a false negative."""
    b = numpyro.sample("b", dist.Normal(0, 5).expand([2]))
    spread, sigma = (numpyro.sample(name, dist.HalfNormal(2)) for name in ("spread", "sigma"))
    shares = numpyro.sample("shares", dist.Dirichlet(jnp.array([1.0, 1, 18])))
    size = numpyro.sample("size", dist.LogNormal(0, 0.5))
    u = numpyro.sample("u", dist.Normal().expand([len(y), 1]))
    rows = mm.densities.reading_log_density(
        y,
        b[0] + b[1] * t + spread * u,
        sigma=sigma,
        false_positive=shares[0],
        false_negative=shares[1],
        false_positive_mean=size,
    )
    numpyro.factor("y", rows.sum())


def assay_data(rng: Random, sets: int) -> Data:
    t = np.broadcast_to(np.linspace(-1, 1, 8), (sets, 25, 8))
    true = np.maximum(rng.normal(rng.normal(2, 1, (sets, 25, 1)) - 3 * t, 1), 0)
    kind = rng.choice(3, t.shape, p=[0.05, 0.05, 0.9])
    return {"y": np.choose(kind, [rng.exponential(1, t.shape), 0, true]), "t": t}


class Case(NamedTuple):
    model: Callable[..., None]
    simulate: Callable[[Random, int], Data]
    sets: int
    peer_sets: int


CASES = {
    case.model.__name__: case
    for case in (
        Case(schools, schools_data, 128, 16),
        Case(logistic_groups, logistic_data, 8, 2),
        Case(censored_growth, growth_data, 8, 2),
        Case(collinear, collinear_data, 8, 2),
        Case(many_counts, counts_data, 2, 2),
        Case(faulty_assay, assay_data, 8, 2),
    )
}


def ours(case: Case, data: Data) -> tuple[float, pd.DataFrame]:
    model = mm.Model.from_numpyro(case.model)
    mm.sample_many(model, data)
    started = time.process_time()
    found = mm.sample_many(model, data)
    seconds = time.process_time() - started
    return seconds / found.query("status == 'ok'")["dataset"].nunique(), found


def peer(case: Case, data: Data, draws: int) -> tuple[float, pd.DataFrame]:
    def chain(key: Array, own: Data) -> dict[str, Array]:
        run = MCMC(NUTS(case.model), num_warmup=WARMUP, num_samples=draws, progress_bar=False)
        run.run(key, **own)
        return run.get_samples()

    data = {name: each[: case.peer_sets] for name, each in data.items()}
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), (case.peer_sets, CHAINS))
        program = jax.jit(jax.vmap(jax.vmap(chain, (0, None)))).lower(keys, data).compile()
        started = time.process_time()
        sites = jax.tree.map(np.asarray, program(keys, data))
        seconds = (time.process_time() - started) / case.peer_sets
    columns = np.concatenate([each.reshape(*each.shape[:3], -1) for each in sites.values()], -1)
    summary = diagnostics.summarise(np.moveaxis(columns, -1, 1))
    names = list(element_names({name: each.shape[3:] for name, each in sites.items()}))
    index = pd.MultiIndex.from_product([range(case.peer_sets), names])
    found = pd.DataFrame(summary.reshape(len(index), -1), index, list(diagnostics.STATISTICS))
    needed = draws * 1000 / found["ess_bulk"].groupby(level=0).min()
    return seconds * (WARMUP + needed.median()) / (WARMUP + draws), found


def agreement(case: Case, data: Data, expected: pd.DataFrame) -> dict[str, float]:
    """Each of the peer's data sets is fitted several times by default, and the fits are pooled."""
    copies = {name: each[: case.peer_sets].repeat(COPIES, axis=0) for name, each in data.items()}
    fits = mm.sample_many(mm.Model.from_numpyro(case.model), copies).query("status == 'ok'")
    fits = fits.assign(variance=fits["sd"] ** 2, noise=fits["mcse"] ** 2)
    groups = fits.groupby([fits["dataset"] // COPIES, "parameter"])
    found = groups[["estimate", "variance", "noise"]].mean().assign(count=groups.size())
    found = found.reindex(expected.index)
    gaps = found["estimate"] - expected["estimate"]
    z = gaps / np.sqrt(found["noise"] / found["count"] + expected["mcse"] ** 2)
    widths = np.sqrt(found["variance"]) / expected["sd"]
    return {
        "means compared": z.count(),
        "RMS of z": np.sqrt((z**2).mean()),
        "largest z": z.abs().max(),
        "largest gap in SDs": (gaps / expected["sd"]).abs().max(),
        "least SD ratio": widths.min(),
        "greatest SD ratio": widths.max(),
    }


def compare(case: Case, draws: int) -> dict[str, float]:
    data = case.simulate(np.random.default_rng(1), case.sets)
    (seconds, found), (peer_seconds, expected) = ours(case, data), peer(case, data, draws)
    return {
        "seconds": seconds,
        "NumPyro": peer_seconds,
        "ratio": peer_seconds / seconds,
        "converged": (found["status"] == "ok").mean(),
    } | agreement(case, data, expected)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(CASES))
    parser.add_argument("--draws", type=int, default=1000, help="in each of NumPyro's chains")
    arguments = parser.parse_args()
    for name in arguments.models or CASES:
        figures = compare(CASES[name], arguments.draws)
        print(name, *(f"{key} {value:.4g}" for key, value in figures.items()), sep="; ", flush=True)
