"""Search for the cheapest design that reaches a target, spending replicates near the answer."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from mismeasure.engine.batching import concatenate
from mismeasure.studies.space import Space
from mismeasure.studies.surface import Observations, Surface
from mismeasure.studies.targets import Intervals, Target

Point = tuple[float, ...]  # a design
FEWEST = 64  # replicates at a time
MOST_ROUNDS, MOST_CONFIRMATIONS, HALVINGS = 40, 3, 7
ROUGHNESS = 0.12  # a score is trusted less by this share of its distance from the goal
MARGIN = 0.3  # by how many of the surface's SDs the answer must clear the goal
REACH = 1.5  # how far a hope may draw the search, in logs
PASSING = 2.0  # Monte Carlo SEs by which its confirmation may fall short


class Answer(NamedTuple):
    design: Point
    fresh: Intervals  # from replicates that had no part in choosing it
    is_reached: bool


@dataclasses.dataclass
class Search:
    """`simulate` takes a count for each of some designs, and gives replicates that are new."""

    space: Space
    target: Target
    replicates: int  # of a confirmation. They set the search's precision too
    simulate: Callable[[dict[Point, int]], dict[Point, Intervals]]
    seen: dict[Point, Intervals] = dataclasses.field(default_factory=dict)

    def run(self) -> Answer:
        self._observe({self._middle(): FEWEST})
        for attempt in range(MOST_CONFIRMATIONS):
            self._narrow()
            chosen = self._cheapest(-MARGIN - attempt)
            answer = self._confirm(tuple(self._best() if chosen is None else chosen))
            again = self._cheapest(0)
            if answer.is_reached:
                # A surface can be wrong in either way. Far beyond the target, look for a saving.
                is_ample = self.target.shortfall(answer.fresh) < -3
                if not (
                    is_ample and again is not None and self._saves(again, answer.design) > 0.05
                ):
                    return answer
            elif again is None:
                break
        return self._bisect() or answer

    def _confirm(self, point: Point) -> Answer:
        fresh = self._observe({point: self.replicates})[point]
        return Answer(point, fresh, self.target.shortfall(fresh) <= PASSING)

    def _passing(self) -> list[Point]:
        """The designs whose own replicates reach the target, from the cheapest."""
        found = (point for point, own in self.seen.items() if self.target.shortfall(own) <= 0)
        return sorted(found, key=self.space.cost)

    def _bisect(self) -> Answer | None:
        """No smooth surface follows a cliff, such as the size below which every fit is refused."""
        designs, costs = self.space.everywhere
        if not self._passing():
            self._observe({tuple(designs[costs.argmax()]): FEWEST})
        for _ in range(HALVINGS):
            if not (passing := self._passing()):
                break
            cheaper = [each for each in self.seen if self._saves(each, passing[0]) > 0]
            failing = max(cheaper, key=self.space.cost, default=tuple(designs[costs.argmin()]))
            point = self.space.between(failing, passing[0])
            if point in self.seen or self.space.cost(point) == math.inf:
                break
            self._observe({point: max(FEWEST, self.replicates // 2)})
        answers = map(self._confirm, self._passing()[: MOST_CONFIRMATIONS + 2])
        return next((each for each in answers if each.is_reached), None)

    def _observe(self, counts: dict[Point, int]) -> dict[Point, Intervals]:
        found = self.simulate(counts)
        for point, new in found.items():
            self.seen[point] = concatenate([self.seen[point], new]) if point in self.seen else new
        fitted = {p: own for p, own in self.seen.items() if not own.flagged.all()} or self.seen
        scores, errors = np.array([self.target.score(each) for each in fitted.values()]).T
        variances = errors**2 + (ROUGHNESS * (scores - self.target.goal)) ** 2
        places = self.space.places(np.array(list(fitted)))
        # An SE falls as the square root of the size, and what costs more is likely to help.
        designs, costs = self.space.everywhere
        centred = self.space.places(designs) - self.space.places(designs).mean(axis=0)
        pull = np.linalg.lstsq(centred, np.argsort(np.argsort(costs)) - len(costs) / 2)[0]
        slopes = 0.5 * pull / max(np.abs(pull).sum(), 1e-9)
        self.surface = Surface.through(
            Observations(places, scores, variances), self.target.goal, slopes
        )
        return found

    def scores(self, designs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their means and SDs. A design whose every fit is refused rules out those nearest it."""
        places, seen = self.space.places(designs), self.space.places(np.array(list(self.seen)))
        mean, sd = self.surface.at(places)
        refused = np.array([each.flagged.all() for each in self.seen.values()])
        if refused.any() and not refused.all():
            mean[refused[cdist(places, seen).argmin(axis=1)]] = -np.inf
        return mean, sd

    def _middle(self) -> Point:
        designs, _ = self.space.everywhere
        middle = designs[np.abs(self.space.places(designs)).sum(axis=1).argmin()]
        return tuple(self.space.rungs_around(middle)[-1])

    def _cheapest(self, hope: float) -> np.ndarray | None:
        """Of the designs whose score, plus `hope` of its SDs, reaches the goal."""
        designs, costs = self.space.everywhere
        for reach in (0.1, 0.02, None):
            mean, sd = self.scores(designs)
            spare = mean + hope * sd - self.target.goal
            if not (spare >= 0).any():
                return None
            best = designs[np.lexsort([-spare, np.where(spare >= 0, costs, np.inf)])[0]]
            if reach:
                designs, costs = self.space.near(best, reach)
        return best

    def _best(self) -> np.ndarray:
        designs, _ = self.space.everywhere
        return designs[self.scores(designs)[0].argmax()]

    def _saves(self, cheaper: np.ndarray | Point, dearer: np.ndarray | Point) -> float:
        """As a share of the dearer one's cost."""
        cost = self.space.cost(dearer)
        return (cost - self.space.cost(cheaper)) / (abs(cost) or 1)

    def _narrow(self) -> None:
        """Simulate beside the likeliest answer and the cheapest plausible one, until they agree."""
        noise, goal = self.target.noise, self.target.goal
        tolerance = noise / math.sqrt(1.5 * self.replicates)
        for _ in range(MOST_ROUNDS):
            likely, hopeful = self._cheapest(0), self._cheapest(1.5)
            if likely is None:
                likely = self._best()
            if hopeful is None and (hopeful := self._cheapest(3)) is None:
                return
            hopeful = self._within_reach(hopeful)
            counts: dict[Point, int] = {}
            for design, enough in ((likely, tolerance), (hopeful, 2.5 * tolerance)):
                [place] = self.space.places(design[None])
                [mean], [sd] = self.surface.at(place[None])
                if sd < max(enough, abs(mean - goal) / 4):
                    continue
                count = FEWEST * int(
                    np.clip((noise / sd) ** 2 / FEWEST, 1, max(1, self.replicates / 2 / FEWEST))
                )
                probes = self.space.rungs_around(design)
                gains = self.surface.gains(place, self.space.places(probes), noise**2 / count)
                gains *= [not self._is_known(tuple(each), tolerance) for each in probes]
                if gains.max() > 0.04 * sd**2:  # or the rungs have told all that they can
                    counts[tuple(probes[gains.argmax()])] = count
            if not counts or sum(len(each.lower) for each in self.seen.values()) > self._most:
                return
            self._observe(counts)

    def _within_reach(self, design: np.ndarray) -> np.ndarray:
        """Part of the way there, if it is far from all that was seen: tiny designs fit slowly."""
        seen = list(self.seen)
        for _ in range(HALVINGS):
            [distances] = cdist(self.space.places(design[None]), self.space.places(np.array(seen)))
            if distances.min() < REACH:
                break
            design = np.array(self.space.between(tuple(design), seen[distances.argmin()]))
        return design

    def _is_known(self, point: Point, tolerance: float) -> bool:
        """Whether more replicates there would add little."""
        if point not in self.seen:
            return False
        score, error = self.target.score(self.seen[point])
        least = max(tolerance, ROUGHNESS * abs(score - self.target.goal)) / 2
        return error < least or bool(self.seen[point].flagged.all())

    @property
    def _most(self) -> int:
        return (6 + 2 * len(self.space.axes)) * max(self.replicates, 4 * FEWEST)
