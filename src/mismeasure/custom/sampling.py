"""Sample a model of the user's own, on one data set or many."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpyro.distributions import biject_to
from numpyro.infer import init_to_feasible

from mismeasure.custom import search
from mismeasure.custom.model import Constants, Inputs, LogDensity, NumPyroModel, latent_sites
from mismeasure.engine import driver, hamiltonian, markov
from mismeasure.engine.base import Sampler
from mismeasure.engine.batching import concatenate, keys_for, over_datasets, repeat, take
from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.engine.diagnostics import STATISTICS, without_moments
from mismeasure.engine.driver import Run
from mismeasure.engine.independence import CAUTIOUS_INDEPENDENCE, INDEPENDENCE
from mismeasure.engine.tracing import fingerprint, traced_as
from mismeasure.errors import InputError
from mismeasure.posterior import settings
from mismeasure.posterior.analysis import Analysis, Estimates, Replicates
from mismeasure.posterior.fit import Fit
from mismeasure.posterior.tables import warn_of_failures

MOST_FOR_INDEPENDENCE, MOST_FOR_MODE, MOST_PARAMETERS = 30, 200, 20_000
TINY = 100  # in a gradient with no more work than this, overhead costs more than waiting does
_HMC = (hamiltonian.COLD_HMC, hamiltonian.CAUTIOUS_COLD_HMC)
_SAMPLERS = {
    "auto": (INDEPENDENCE, *_HMC, markov.CAUTIOUS_COLD_NUTS),
    "hmc": _HMC,
    "nuts": (markov.NUTS, markov.COLD_NUTS, markov.CAUTIOUS_COLD_NUTS),
    "rwm": (markov.RANDOM_WALK, markov.COLD_RANDOM_WALK),
    "independence": (INDEPENDENCE, CAUTIOUS_INDEPENDENCE),
}
_FACTORISES = re.compile(r"\b(cholesky|eigh?|lu|qr|svd|triangular_solve)\b")


@dataclasses.dataclass(frozen=True)
class Model:
    """`logdensity(params, data)` is a JAX function; `init` is a dict of unconstrained arrays."""

    logdensity: Callable[..., Any]
    init: Mapping[str, Any] | None

    @classmethod
    def from_numpyro(cls, function: Callable[..., Any]) -> "Model":
        """A NumPyro model, which is called as `function(**data)`."""
        return cls(function, None)


def sample(
    model: Model, data: Any = None, *, seed: int = 0, level: float = 0.95, **arguments: Any
) -> Fit:
    """Sample one posterior.

    `sampler`, `ess`, `draws`, `warmup`, `chains` and `level` are as in `fit`.
    """
    seed, level = settings.checked_seed(seed), settings.checked_level(level)
    found, posterior = sample_batch(model, data, None, seed, level=level, **arguments)
    summary = found.frame(0)
    meanless = ", ".join(summary.index[summary["estimate"].isna() & summary["median"].notna()])
    notes = [f"The tails of {meanless} are too heavy for a mean or SD. Use the quantiles."]
    fit = Fit(summary, found.status[0], take(posterior, 0), notes if meanless else (), level)
    fit.warn_unless_converged()
    return fit


def sample_many(model: Model, data: Any, *, seed: int = 0, **arguments: Any) -> pd.DataFrame:
    """Sample the data sets along each array's first axis. Plain numbers are shared by all."""
    lengths = {len(each) for each in jax.tree.leaves(_split(data)[0]) if each.ndim}
    if len(lengths) != 1 or 0 in lengths:
        raise InputError(
            "Each array needs the data sets on its first axis, but the lengths of those axes are "
            f"{sorted(lengths)}. Broadcast any array that they share."
        )
    labels = range(lengths.pop())
    outcome, _ = sample_batch(model, data, labels, settings.checked_seed(seed), **arguments)
    warn_of_failures(outcome.status)
    return outcome.stacked("dataset", labels)


def sample_batch(
    model: Model,
    data: Any,
    labels: range | None,
    seed: Any,
    *,
    sampler: str = "auto",
    ess: int = 1000,
    draws: int | None = None,
    warmup: int | None = None,
    chains: int | None = None,
    level: float = 0.95,
    keep_draws: bool = False,
) -> tuple[Estimates, driver.Posterior]:
    """With no `labels`, `data` is a single data set."""
    if not isinstance(model, Model):
        raise InputError(
            "`model` must be an mm.Model(logdensity, init) or Model.from_numpyro(...)."
        )
    if sampler == "gibbs":
        raise InputError(
            f"sampler='gibbs' cannot serve your own model. Use {', '.join(_SAMPLERS)}."
        )
    samplers = _SAMPLERS[settings.one_of("sampler", sampler, _SAMPLERS)]
    run = settings.make_run(ess, draws, warmup, chains, alone=labels is None, level=level)
    run = dataclasses.replace(run, keep_draws=run.keep_draws or keep_draws)
    arrays, constants = _split(data)
    count = len(labels or [0])
    arrays = jax.tree.map(
        lambda each: each if labels and each.ndim else repeat(each, count), arrays
    )
    with ONE_AT_A_TIME, jax.enable_x64(True):
        density, start, names = _bind(model, take(arrays, 0), constants)

    if sampler == "auto" and len(start) > MOST_FOR_INDEPENDENCE:
        samplers = samplers[1:]
    if len(start) > MOST_FOR_MODE:
        samplers = tuple(each for each in samplers if not each.from_mode)
    if not samplers:
        raise InputError(f"sampler={sampler!r} serves {MOST_FOR_MODE} parameters at most. Use hmc.")
    inputs = Inputs(repeat(start, count), arrays)
    posterior = _sample(density, inputs, keys_for(seed, labels or [0]), samplers, run)
    found = Estimates.blank(count, names, STATISTICS)
    found.record(np.arange(count), names, posterior.summary, posterior.status, posterior.draws)
    return found, posterior


def _sample(
    density: LogDensity, inputs: Inputs, keys: np.ndarray, samplers: Sequence[Sampler], run: Run
) -> driver.Posterior:
    climbs = inputs.start.shape[1] <= MOST_FOR_INDEPENDENCE or samplers[0].from_mode
    choosy = samplers == _SAMPLERS["auto"]
    work = density.size * search.SIDE_BY_SIDE
    explore = over_datasets(search.explore, density, climbs, choosy, work=work, alone=run.alone)
    mode, tails = explore(inputs)
    if density.size <= TINY:
        samplers = [dataclasses.replace(s, widest=16) if s is _HMC[0] else s for s in samplers]
    # The few data sets that need warping are sampled apart, so that the others do not pay for it.
    is_warped, parts = np.asarray(tails.warp.scale).any(axis=1), []
    for own, warp in ((~is_warped, None), (is_warped, tails.warp)):
        if own.any():
            batch, own_keys = take(
                (inputs._replace(mode=mode, warp=warp), keys), slice(None) if own.all() else own
            )
            parts.append(driver.sample(density, batch, own_keys, samplers, run))
    posterior = take(concatenate(parts), np.argsort(np.argsort(is_warped, kind="stable")))
    return posterior._replace(summary=without_moments(posterior.summary, tails.lacks_mean))


@dataclasses.dataclass(frozen=True)
class ModelAnalysis(Analysis):
    model: Model
    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, model: Model, **arguments: Any) -> "ModelAnalysis":
        return cls(model, arguments)

    def fit_replicates(
        self, data: Replicates, replicates: range, seed: str, keep_draws: bool = False
    ) -> Estimates:
        arguments = {**self.arguments, "keep_draws": keep_draws}
        return sample_batch(self.model, data, replicates, seed, **arguments)[0]

    def fingerprint(self, data: Replicates) -> list[float]:
        """The log-density at a fixed point."""
        if not isinstance(self.model, Model):
            return []
        arrays, constants = _split(data)
        with ONE_AT_A_TIME, jax.enable_x64(True):
            density, start, _ = _bind(self.model, arrays, constants)
            point: Any = start + np.linspace(0.3, 0.1, len(start))
            return [float(np.nan_to_num(density.log_density(point, Inputs(point, arrays))))]


def _has_gaps(value: Any) -> bool:
    """Whether cells are marked as missing in a way that `np.asarray` drops, or turns into NaN."""
    if isinstance(value, list | tuple):
        return any(_has_gaps(each) for each in value if not isinstance(each, float | int))
    if isinstance(value, pd.DataFrame):
        return any(_has_gaps(column) for _, column in value.items())
    if pd.api.types.is_extension_array_dtype(getattr(value, "dtype", None)):
        return bool(pd.isna(value).any())
    nulls = getattr(value, "null_count", 0)  # a number in Arrow, and a method in Polars
    if np.any(np.asarray(nulls() if callable(nulls) else nulls)):
        return True
    return value is None or value is pd.NA or np.ma.is_masked(value)


def _split(data: Any) -> tuple[Any, Constants]:
    """The arrays, and the entries that stay Python values because they may be sizes or switches."""

    def as_array(value: Any) -> np.ndarray:
        if _has_gaps(value):
            raise InputError(
                "The data have masked or missing cells, which your model cannot see as such. Drop "
                "them, or fill them in and pass the mask as an array of its own."
            )
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"The data must be numbers, not {array.dtype}. Code categories as 0, 1, ..."
            )
        return array.astype(float) if array.dtype.kind == "f" else array

    def as_arrays(tree: Any) -> Any:
        return jax.tree.map(as_array, tree, is_leaf=lambda each: isinstance(each, list))

    if hasattr(data, "columns"):
        data = {name: data[name] for name in data.columns}
    if not isinstance(data, Mapping):
        return as_arrays({} if data is None else data), ()
    constants = {name: each for name, each in data.items() if isinstance(each, int | str | None)}
    return as_arrays({n: each for n, each in data.items() if n not in constants}), tuple(
        constants.items()
    )


def _bind(
    model: Model, arrays: Any, constants: Constants
) -> tuple[LogDensity, np.ndarray, list[str]]:
    """The engine's model for data like this one, where to start it, and what it reports."""
    kind, init, afresh = LogDensity, model.init, object()
    if init is None:
        with traced_as(afresh):
            init = _zeros_for_sites(model.logdensity, {**arrays, **dict(constants)})
        kind = NumPyroModel
    if not isinstance(init, Mapping) or not init:
        raise InputError(
            "A model needs parameters: `init` is a dict of arrays, such as {'mu': 0.0}."
        )
    start = np.concatenate([np.ravel(np.asarray(each, float)) for each in init.values()])
    if len(start) > MOST_PARAMETERS:
        raise InputError(f"A model may have {MOST_PARAMETERS:,} parameters, not {len(start):,}.")
    density = kind(
        model.logdensity, tuple((n, np.shape(each)) for n, each in init.items()), constants, afresh
    )
    inputs = Inputs(start, arrays)  # type: ignore[arg-type]
    program = jax.make_jaxpr(lambda *both: density.log_density(*both))(start, inputs)
    if shape := program.out_avals[0].shape:
        raise InputError(f"The log-density must be one number, not of shape {shape}. Sum it.")
    sizes = [getattr(v.aval, "size", 1) for step in program.eqns for v in step.outvars]
    # A size this large turns batches into loops, which factorisations need: see engine.linalg.
    size = 2**19 if _FACTORISES.search(str(program)) else 2 * max(sizes, default=1)
    shapes: dict[str, tuple[int, ...]] = {}

    def report(position: jax.Array, data: Inputs) -> dict[str, jax.Array]:
        named = density.named(position, data)
        shapes.update({name: np.shape(each) for name, each in named.items()})
        return named

    reporting = jax.make_jaxpr(report)(start, inputs)
    edition: object = fingerprint(program), fingerprint(reporting), *shapes
    if "callback" in str(program):  # the Python that it calls is not in the program
        edition = edition, model.logdensity
    density = dataclasses.replace(density, size=size, edition=edition)
    return density, start, list(element_names(shapes))


def element_names(shapes: Mapping[str, tuple[int, ...]]) -> Iterable[str]:
    for name, shape in shapes.items():
        yield from (f"{name}[{', '.join(map(str, i))}]" if i else name for i in np.ndindex(shape))


def _zeros_for_sites(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Zeros in the unconstrained space of each site that is sampled."""
    sites = {}

    def find(arrays: dict[str, Any]) -> None:
        for name, site in latent_sites(function, arguments | arrays, 0, init_to_feasible).items():
            if (support := site["fn"].support).is_discrete:
                raise InputError(f"The site {name!r} is discrete. Sum it out of the model.")
            sites[name] = np.zeros(biject_to(support).inverse_shape(np.shape(site["value"])))

    jax.eval_shape(
        find,
        {n: each for n, each in arguments.items() if isinstance(each, np.ndarray | np.generic)},
    )
    return sites
