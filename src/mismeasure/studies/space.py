"""The designs that a plan may choose among, and what they cost."""

import dataclasses
import functools
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
from scipy.stats import qmc

from mismeasure.errors import InputError
from mismeasure.studies.scenarios import Scenario

STEP = math.log(2) / 2  # between the values at which the search simulates
LEAST_SPAN, MOST_SETTINGS, CANDIDATES = 2.0, 5, 2048


@dataclasses.dataclass(frozen=True)
class Axis:
    """A setting's range. A value's place is its log, shifted if need be, about the middle."""

    low: float
    high: float
    step: int  # between the values that it may take, or 0 if it takes any

    @classmethod
    def of(cls, name: str, given: object, usual: object) -> Self:
        """Its values are whole if the ends are, unless the study's `usual` one is a float."""
        if isinstance(given, range) and len(given) > 1 and given.step > 0:
            return cls(given[0], given[-1], given.step)
        ends = list(given) if isinstance(given, tuple | list | np.ndarray) else []
        real = all(isinstance(x, numbers.Real) and math.isfinite(x) for x in ends)
        if not (len(ends) == 2 and real and ends[0] < ends[1]):
            raise InputError(
                f"`vary` takes the least and the greatest value of {name!r}, as in (100, 5000), "
                f"or a range(), not {given!r}."
            )
        kinds = ends if usual is None else [usual]
        whole = all(isinstance(x, numbers.Integral) for x in kinds) and not any(x % 1 for x in ends)
        return cls(float(ends[0]), float(ends[1]), int(whole))

    @property
    def _shift(self) -> float:
        return 0.0 if self.low > 0 else (self.high - self.low) / 30 - self.low

    @property
    def _logs(self) -> np.ndarray:
        return np.log(np.array([self.low, self.high]) + self._shift)

    @property
    def stretch(self) -> float:
        """A narrow range, such as a reliability's, may matter as much as a wide one."""
        return max(1.0, LEAST_SPAN / np.ptp(self._logs))

    def place(self, values: np.ndarray) -> np.ndarray:
        return (np.log(values + self._shift) - self._logs.mean()) * self.stretch

    def along(self, shares: np.ndarray) -> np.ndarray:
        """The values at these shares of the way from one end's place to the other's."""
        values = np.exp(np.interp(shares, [0, 1], self._logs)) - self._shift
        if self.step:
            return self.low + self.step * np.round((values - self.low) / self.step)
        unit = 10.0 ** (
            np.floor(np.log10(np.minimum(values + self._shift, self.high - self.low))) - 2
        )
        tidy = np.array([float(f"{x:.12g}") for x in np.round(values / unit) * unit])
        return np.select(
            [shares <= 0, shares >= 1], [self.low, self.high], tidy.clip(self.low, self.high)
        )

    def share(self, value: float) -> float:
        return float(np.interp(np.log(value + self._shift), self._logs, [0, 1]))

    @functools.cached_property
    def rungs(self) -> np.ndarray:
        """The few values at which the search simulates, since a new size may be compiled for."""
        count = round(np.ptp(self._logs) * self.stretch / STEP)
        return np.unique(self.along(np.linspace(0, 1, count + 1)))

    def around(self, value: float) -> np.ndarray:
        """The rungs on either side."""
        return np.unique([self.rungs[self.rungs <= value][-1], self.rungs[self.rungs >= value][0]])


@dataclasses.dataclass(frozen=True)
class Space:
    """A design is a row of values, one for each axis."""

    axes: dict[str, Axis]
    held: Scenario
    price: Callable[..., float] | None
    allows: Callable[..., bool] | None  # the simulator's own word on which designs there are

    @classmethod
    def of(
        cls,
        vary: object,
        scenarios: list[Scenario],
        cost: Callable[..., float] | None,
        allows: Callable[..., bool] | None,
    ) -> Self:
        if not isinstance(vary, Mapping) or not 0 < len(vary) <= MOST_SETTINGS:
            raise InputError(
                f"`vary` must give the range of 1 to {MOST_SETTINGS} settings, as in "
                "{'n': (100, 5000)}."
            )
        if cost is not None and not callable(cost):
            raise InputError("`cost` must be a function of the settings, as in lambda n: 40 * n.")
        held = {name: value for name, value in scenarios[0].items() if name not in vary}
        for name, value in held.items():
            if any(each[name] != value for each in scenarios):
                raise InputError(
                    f"The study has several values of {name!r}, and a plan is for one. Put it in "
                    f"`vary`, or fix it with given={{{name!r}: {value!r}}}."
                )
        axes = {name: Axis.of(name, ends, scenarios[0].get(name)) for name, ends in vary.items()}
        return cls(axes, held, cost, allows)

    def named(self, design: np.ndarray | tuple[float, ...]) -> dict[str, float]:
        pairs = zip(self.axes.items(), design, strict=True)
        return {name: round(x) if axis.step else float(x) for (name, axis), x in pairs}

    def places(self, designs: np.ndarray) -> np.ndarray:
        pairs = zip(self.axes.values(), designs.T, strict=True)
        return np.column_stack([axis.place(values) for axis, values in pairs])

    @functools.cached_property
    def _priced(self) -> list[str]:
        """The settings that `cost` asks for."""
        assert self.price is not None
        names, own = [*self.axes, *self.held], inspect.signature(self.price).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in own.values())
        return [name for name in names if takes_all or name in own]

    def cost(self, design: np.ndarray | tuple[float, ...]) -> float:
        """Infinite for a design that cannot be had."""
        varied = self.named(design)
        if self.allows and not self.allows(**varied):
            return math.inf
        if self.price is None:
            return sum(varied.values())
        settings = self.held | varied
        try:
            found = float(self.price(**{name: settings[name] for name in self._priced}))  # type: ignore[arg-type]
        except TypeError as error:
            raise InputError(
                f"`cost` is called with {settings} as keywords, and must give a number: {error}."
            ) from error
        if math.isnan(found):
            raise InputError(f"`cost` is NaN for {varied}. Give inf where there is no such design.")
        return found

    def _with_costs(self, designs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        designs = np.unique(designs, axis=0)
        costs = np.array([self.cost(each) for each in designs.tolist()])
        return designs[costs < np.inf], costs[costs < np.inf]

    def _at(self, shares: np.ndarray) -> np.ndarray:
        pairs = zip(self.axes.values(), shares.T, strict=True)
        return np.column_stack([axis.along(own) for axis, own in pairs])

    @functools.cached_property
    def _spread(self) -> np.ndarray:
        """Even points in (−1, 1)."""
        return 2 * qmc.Sobol(len(self.axes), seed=0).random(CANDIDATES) - 1

    @functools.cached_property
    def everywhere(self) -> tuple[np.ndarray, np.ndarray]:
        """Designs over the whole space, its edges and corners too, with their costs."""
        corners = list(itertools.product((0, 1), repeat=len(self.axes)))
        designs, costs = self._with_costs(self._at(np.vstack([0.5 + 0.55 * self._spread, corners])))
        if not len(designs):
            raise InputError("No design in the ranges of `vary` has a finite cost, or is possible.")
        return designs, costs

    def near(self, design: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
        """As `everywhere`, within this share of each range."""
        shares = self._shares(design) + reach * self._spread[:512]
        return self._with_costs(np.vstack([design, self._at(shares)]))

    def _shares(self, design: np.ndarray | tuple[float, ...]) -> np.ndarray:
        return np.array([axis.share(x) for axis, x in zip(self.axes.values(), design, strict=True)])

    def between(self, one: tuple[float, ...], other: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(self._at((self._shares(one) + self._shares(other))[None] / 2)[0])

    def rungs_around(self, design: np.ndarray) -> np.ndarray:
        """The designs at which to simulate, to learn of this one."""
        sides = [axis.around(x) for axis, x in zip(self.axes.values(), design, strict=True)]
        found, _ = self._with_costs(np.array(list(itertools.product(*sides))))
        return found if len(found) else design[None]
