"""Functions of the parameters, summarised for each data set of a batch as `Fit.derive` does."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from mismeasure.engine import diagnostics
from mismeasure.engine.batching import take
from mismeasure.errors import InputError
from mismeasure.regression.estimators import wald
from mismeasure.regression.estimators.base import Estimate
from mismeasure.regression.results.draws import Draws

Estimand = Callable[[dict[str, np.ndarray]], np.ndarray]


class Estimands(NamedTuple):
    functions: Mapping[str, Estimand]
    level: float

    @classmethod
    def of(cls, given: object, level: float) -> Self:
        if given is not None and not (
            isinstance(given, Mapping)
            and all(isinstance(name, str) and callable(each) for name, each in given.items())
        ):
            raise InputError("`derive` must be a dict of functions of the parameters, by name.")
        return cls(dict(given or {}), level)

    def summarise(
        self, found: Estimate, names: Sequence[str], shown: np.ndarray, scales: wald.Scales
    ) -> np.ndarray:
        """(data set, estimand, statistic). `names` are those of the parameters that are `shown`."""
        count, _, statistics = found.summary.shape
        summary = np.full((count, len(self.functions), statistics), np.nan)
        for i in np.flatnonzero(~np.isnan(found.summary[:, shown, 0]).any(axis=1)):
            if found.posterior:
                values = self.evaluate(names, found.posterior.draws[i][shown])
                summary[i] = diagnostics.summarise(values, self.level)
                continue
            draws = Draws.around(take(found.point, i), scales, found.priors, self.level)
            summary[i] = draws.summarise(self.evaluate(names, draws.flat().T[shown]).T)
        return summary

    def evaluate(self, names: Sequence[str], draws: np.ndarray) -> np.ndarray:
        values, parameters = [], dict(zip(names, draws, strict=True))
        for name, function in self.functions.items():
            if name in parameters:
                raise InputError(f"The estimand {name!r} has the name of a parameter. Rename it.")
            try:
                with np.errstate(all="ignore"):
                    values.append(np.broadcast_to(function(parameters), draws.shape[1:]))
            except (KeyError, ValueError, TypeError) as error:
                raise InputError(
                    f"The estimand {name!r} must give one number for each draw of the parameters "
                    f"{', '.join(names)}, but raised {error!r}."
                ) from error
        return np.array(values, float)
