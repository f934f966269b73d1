"""Sample a batch of data sets, each until it converges, retrying those that do not."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mismeasure.engine import diagnostics
from mismeasure.engine.base import BLOCK_LENGTH, Block, Model, Sampler, Status
from mismeasure.engine.batching import (
    batch_size,
    batched,
    in_chunks,
    lanes,
    on_cpu,
    progress,
    take,
    to_host,
    workers,
)
from mismeasure.engine.compiling import Effort
from mismeasure.engine.history import Assessment, History
from mismeasure.engine.ladder import climb
from mismeasure.engine.mode import audit, find_mode, stay_at_start

MOST_RHAT = 1.01
LEAST_ESS = 400  # for a run of fixed length to count as converged
MOST_DIVERGENT_SHARE = 0.001
_ESS, _RHAT = map(diagnostics.STATISTICS.index, ("ess_bulk", "rhat"))


@dataclasses.dataclass(frozen=True)
class Run:
    """How long to sample: until `ess`, or for exactly `draws` per chain."""

    ess: int = 1000
    chains: int = 4
    draws: int | None = None
    warmup: int | None = None
    keep_draws: bool = False
    alone: bool = False  # one data set is all there is, so nothing is padded to a batch's width


class Posterior(NamedTuple):
    """Results, with data sets on each array's first axis."""

    summary: np.ndarray  # (data set, parameter, statistic)
    status: np.ndarray
    sampler: np.ndarray
    fineness: np.ndarray  # how many times the model was refined
    divergences: np.ndarray
    draws: np.ndarray  # of objects: each (parameter, chain, draw), or None unless kept
    latent: np.ndarray  # likewise


def sample(
    model: Model, data: Any, keys: np.ndarray, samplers: Sequence[Sampler], run: Run
) -> Posterior:
    """Sample every data set with the first sampler, and those that mix badly with the next."""

    def attempt(model: Model, sturdiness: int, index: np.ndarray) -> Posterior:
        own = _Attempt(model, samplers[sturdiness], run, model.work(data), model.monitored(data))
        return in_chunks(own, own.chunk_size(len(index)), take(data, index), keys[index])

    posterior, fineness = climb(model, len(keys), attempt, samplers)
    return posterior._replace(fineness=fineness)


@dataclasses.dataclass(frozen=True)
class _Attempt:
    """One sampler's try at one chunk of data sets."""

    model: Model
    sampler: Sampler
    run: Run
    work: int
    monitored: slice | np.ndarray

    @property
    def block_size(self) -> int:
        return self.run.chains * BLOCK_LENGTH

    @property
    def width(self) -> int:
        widest = self.sampler.widest if on_cpu() else 4096
        return 1 if self.run.alone else lanes(self.work * self.block_size // 4, widest)

    @property
    def most_blocks(self) -> int:
        if self.run.draws:
            return math.ceil(self.run.draws / BLOCK_LENGTH)
        # R-hat needs about as many draws as an ESS of 1,000, however little is asked for.
        return math.ceil(max(self.run.ess, 1000) * self.sampler.draws_per_ess / self.block_size)

    def chunk_size(self, data_sets: int) -> int:
        """A few calls' worth, so that those still running can be packed into full calls."""
        calls = min(8, math.ceil(data_sets / self.width / workers()))
        return self.width * calls if on_cpu() else self.width

    def _call(self, function: Callable[..., Any], *static: Any, stay: bool = False) -> Any:
        evaluations = 30
        if function is self.sampler.advance:
            evaluations = self.block_size * (1 if self.run.alone else 64)
        effort = Effort.worth(max(self.work, 500) * evaluations, self.run.alone)
        return batched(
            function, *static, width=self.width, effort=effort, alone=self.run.alone, stay=stay
        )

    def __call__(self, data: Any, keys: np.ndarray) -> Posterior:
        with progress(None, "draws", shown=self.run.alone) as bar:
            return self._fit(data, keys, bar)

    def _fit(self, data: Any, keys: np.ndarray, bar: Any) -> Posterior:
        locate = find_mode if self.sampler.from_mode else stay_at_start
        mode, probes = self._call(locate, self.model)(data)
        result = self._blank(np.array(mode.status), probes.shape[-1])
        if self.model.refined():  # then a look around the mode may save a wasted run
            coarse = self._call(audit, self.model)(probes, data) == Status.INEXACT
            result.status[coarse & (result.status == Status.OK)] = Status.INEXACT
        active = np.flatnonzero(result.status == Status.OK)
        if not active.size:
            return result
        state = self._warm_up(*take((data, mode, keys), active))
        self._sample(result, active, data, state, bar)
        return result

    def _sample(
        self, result: Posterior, active: np.ndarray, data: Any, state: Any, bar: Any
    ) -> None:
        """Add blocks of draws, recording each data set and dropping it as it finishes."""
        history, data = History(len(result.status), self.run.draws), take(data, active)
        due = np.full(len(active), self.most_blocks)
        while active.size:
            state, block = self._advance(data, state)
            history.add(block, active)
            bar.update(self.block_size)
            blocks = len(history)
            if blocks == 1 and not self.run.draws:
                ess = history.rough_efficiency(active) * self.block_size
                due = self._blocks_needed(1, ess, at_least=1)
            ready = np.flatnonzero(due <= blocks)
            if not ready.size:
                continue
            found = history.assess(active[ready])
            ess = np.fmin.reduce(found.summary[:, self.monitored, _ESS], axis=1)
            due[ready] = self._blocks_needed(blocks, ess, at_least=1.2 * blocks)
            ended = self._mixed(found.summary) | self._hopeless(blocks, ess, found.divergences)
            if ended.any():
                done, left = ready[ended], np.delete(np.arange(len(active)), ready[ended])
                self._record(result, active[done], take(data, done), take(found, ended), history)
                active, due, data, state = take((active, due, data, state), left)

    def _advance(self, data: Any, state: Any) -> tuple[Any, Block]:
        state, block = self._call(self.sampler.advance, self.model, stay=True)(data, state)
        return take(to_host(state), slice(batch_size(data))), block

    def _blank(self, status: np.ndarray, parameters: int) -> Posterior:
        size = len(status)
        return Posterior(
            summary=np.full((size, parameters, len(diagnostics.STATISTICS)), np.nan),
            status=status,
            sampler=np.full(size, self.sampler.name, object),
            fineness=np.zeros(size, int),
            divergences=np.zeros(size, int),
            draws=np.full(size, None, object),
            latent=np.full(size, None, object),
        )

    def _warm_up(self, data: Any, mode: Any, keys: np.ndarray) -> Any:
        for_each = functools.partial(np.full, len(keys))
        thinning = 1 if self.run.draws else self.sampler.thinning
        if self.run.warmup is None:
            blocks = self.sampler.warmup_blocks * self.sampler.thinning // thinning
        else:
            blocks = max(1, math.ceil(self.run.warmup / (BLOCK_LENGTH * thinning)))
        state = self._call(self.sampler.start, self.model, self.run.chains)(
            data, mode, keys, for_each(self.sampler.tuning), for_each(thinning)
        )
        for left in reversed(range(blocks)):
            state, _ = self._advance(data, state)
            state = self._call(self.sampler.adapt)(state, for_each(left))
        return state

    def _blocks_needed(self, blocks: int, ess: np.ndarray, at_least: float) -> np.ndarray:
        """When to look next: diagnostics cost about as much as the fastest draws do."""
        growth = self.run.ess / np.maximum(np.nan_to_num(ess), 1)
        needed = np.clip(blocks * growth, at_least, max(8, self.run.ess / 125, 4 * blocks))
        if not on_cpu():  # where each length of run is compiled, so two in each doubling will do
            unit = 2 ** np.maximum(np.floor(np.log2(needed)) - 1, 0)
            needed = np.ceil(needed / unit) * unit
        return np.minimum(np.ceil(needed), self.most_blocks).astype(int)

    def _hopeless(self, blocks: int, ess: np.ndarray, divergences: np.ndarray) -> np.ndarray:
        """Whether the cap is reached, or running on to it could not help."""
        allowed = MOST_DIVERGENT_SHARE * self.most_blocks * self.block_size
        too_slow = (blocks >= 8) & (ess * self.most_blocks / blocks < 0.2 * self.run.ess)
        return (blocks >= self.most_blocks) | too_slow | (divergences > allowed)

    def _mixed(self, summary: np.ndarray) -> np.ndarray:
        ess = min(LEAST_ESS, self.run.ess) if self.run.draws else self.run.ess
        summary = summary[:, self.monitored]
        mixed = (summary[..., _ESS] >= ess) & (summary[..., _RHAT] <= MOST_RHAT)
        # A correlation matrix's diagonal, for one, is constant.
        constant = summary[..., 1] <= 1e-14 * np.abs(summary[..., 0])
        return (mixed | constant).all(axis=1) & ~constant.all(axis=1)

    def _record(
        self, result: Posterior, index: np.ndarray, data: Any, found: Assessment, history: History
    ) -> None:
        draws = self.run.chains * (self.run.draws or len(history) * BLOCK_LENGTH)
        status = np.where(self._mixed(found.summary), Status.OK, Status.NOT_MIXED)
        status[found.divergences > MOST_DIVERGENT_SHARE * draws] = Status.DIVERGENT
        status[found.misses_a_tail] = Status.HEAVY_TAILS
        verdict = self._call(audit, self.model)(found.extremes, data)
        result.status[index] = np.where(verdict == Status.OK, status, verdict)
        result.summary[index], result.divergences[index] = found.summary, found.divergences
        if self.run.keep_draws:
            whole = history.draws(index)
            for i, place in enumerate(index):
                result.draws[place], result.latent[place] = take((whole.draws, whole.latent), i)
