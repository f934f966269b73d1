"""How far the data have narrowed each parameter from its prior."""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from mismeasure.engine.batching import batched, repeat
from mismeasure.engine.compiling import Effort
from mismeasure.trajectories.inputs.priors import FALSE, Specification
from mismeasure.trajectories.inputs.series import Scales
from mismeasure.trajectories.model.kinetics import TRAITS
from mismeasure.trajectories.model.priors import Priors

LEAST_NARROWING = 0.3  # below this the data hold no more information than the prior does
_PROBABILITIES = np.linspace(0, 1, 1001)[1:-1]
_RATIOS = (*TRAITS, "false_positive_mean")  # whose intervals are compared on the log scale


def _quantiles(priors: Priors) -> Array:
    return jnp.hstack([each.values(each.quantiles(jnp.array(_PROBABILITIES))) for each in priors])


def prior_quantiles(spec: Specification, scales: Scales) -> dict[str, np.ndarray]:
    """At each tenth of a percent, for each parameter of the summary that has a proper prior."""
    [found] = batched(_quantiles, width=1, effort=Effort.LEAST)(repeat(spec.priors(scales), 1))
    quantiles = dict(zip((name for block in spec.blocks for name in block), found.T, strict=True))
    if share := spec.model.share:  # the other weight varies too little to matter here
        [other] = set(FALSE) - {share}
        quantiles[share] = quantiles[share] * (1 - quantiles[other].mean())
    flat = [name for name, choice in spec.chosen.items() if choice.prior is None]
    return {name: quantiles[name] for name in spec.parameters if name not in flat}


def prior_density(quantiles: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    return lambda grid: np.gradient(np.interp(grid, quantiles, _PROBABILITIES), grid)


def compare(draws: Mapping[str, np.ndarray], priors: Mapping[str, np.ndarray]) -> pd.DataFrame:
    rows = {}
    for name, own in draws.items():
        before = np.full(2, np.nan)
        if name in priors:
            before = np.interp([0.05, 0.95], _PROBABILITIES, priors[name])
        after = np.quantile(own, [0.05, 0.95])
        widths = np.diff(np.log([before, after]) if name in _RATIOS else [before, after]).ravel()
        narrowing = 1 - widths[1] / widths[0]
        # A posterior that has left its prior has learnt something, however wide it is.
        stayed = before[0] < np.median(own) < before[1]
        rows[name] = (*before, *after, narrowing, bool(stayed and narrowing < LEAST_NARROWING))
    columns = ["prior_5%", "prior_95%", "posterior_5%", "posterior_95%", "narrowing"]
    table = pd.DataFrame.from_dict(rows, orient="index", columns=[*columns, "rests_on_prior"])
    return table.rename_axis("parameter")
