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
    batched,
    concatenate,
    in_chunks,
    lanes,
    on_cpu,
    progress,
    take,
    to_host,
    workers,
)
from mismeasure.engine.mode import audit, find_mode, stay_at_start

MOST_RHAT = 1.01
LEAST_ESS = 400  # for a run of fixed length to count as converged
MOST_PARETO_K = 0.7
NEGLIGIBLE_WEIGHT = 0.0025  # this share of the posterior, 4 SDs out, changes an SD by 2%
MOST_DIVERGENT_SHARE = 0.001
LIGHT_WORK = 1000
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
    """Sample every data set with the first sampler, and those that mix badly with the next.

    Where the model finds its own approximation too coarse, the same sampler runs again on the
    refined model.
    """
    pending = {(0, 0): np.arange(len(keys))}
    models, results = [model], None
    while pending:
        fineness, sturdiness = min(pending)
        index = pending.pop((fineness, sturdiness))
        attempt = _Attempt(models[fineness], samplers[sturdiness], run, models[fineness].work(data))
        found = in_chunks(attempt, attempt.chunk_size(len(index)), take(data, index), keys[index])
        found.fineness[:] = fineness
        results = results or found
        for whole, part in zip(results, found, strict=True):
            whole[index] = part

        if fineness + 1 == len(models) and (finer := models[fineness].refined()):
            models.append(finer)
        for status in np.unique(found.status):
            if stage := _retry(status, fineness, sturdiness, len(models), samplers):
                failed = index[found.status == status]
                pending[stage] = np.union1d(pending.get(stage, failed), failed)
    assert results is not None
    return results


def _retry(
    status: Status, fineness: int, sturdiness: int, models: int, samplers: Sequence[Sampler]
) -> tuple[int, int] | None:
    """The model and the sampler to try next, if any could help."""
    if status in (Status.INEXACT, Status.NO_MODE) and fineness + 1 < models:
        return fineness + 1, sturdiness
    mixed_badly = status in (Status.NOT_MIXED, Status.DIVERGENT, Status.HEAVY_TAILS)
    for place in range(sturdiness + 1, len(samplers)):
        if mixed_badly or (status == Status.NO_MODE and not samplers[place].from_mode):
            return fineness, place
    return None


@dataclasses.dataclass(frozen=True)
class _Attempt:
    """One sampler's try at one chunk of data sets."""

    model: Model
    sampler: Sampler
    run: Run
    work: int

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
        return self.width * min(8, math.ceil(data_sets / self.width / workers()))

    def _call(self, function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
        once = self.work < LIGHT_WORK and function is not self.sampler.advance
        return batched(
            function,
            *static,
            width=self.width,
            light=once and (self.width == 1 or function is not find_mode),
        )

    def __call__(self, data: Any, keys: np.ndarray) -> Posterior:
        locate = find_mode if self.sampler.from_mode else stay_at_start
        mode, probes = self._call(locate, self.model)(data)
        result = self._blank(np.array(mode.status), probes.shape[-1])
        if self.model.refined():  # then a look around the mode may save a wasted run
            coarse = np.asarray(self._call(audit, self.model)(probes, data)) == Status.INEXACT
            result.status[coarse & (result.status == Status.OK)] = Status.INEXACT
        active = np.flatnonzero(result.status == Status.OK)
        if not active.size:
            return result
        data = take(data, active)
        state = self._warm_up(data, take(mode, active), keys[active])

        with progress(None, "draws", shown=self.run.alone) as bar:
            self._sample(result, active, data, state, bar)
        return result

    def _sample(
        self, result: Posterior, active: np.ndarray, data: Any, state: Any, bar: Any
    ) -> None:
        """Add blocks of draws, recording each data set and dropping it as it finishes."""
        blocks: list[Block] = []
        due = np.full(len(active), self.most_blocks)
        while active.size:
            state, block = self._call(self.sampler.advance, self.model)(data, state)
            blocks.append(block)
            bar.update(self.block_size)
            if len(blocks) == 1 and not self.run.draws:
                efficiency = _reduce(diagnostics.rough_efficiency, block.draws)
                efficiency = np.fmin.reduce(efficiency, axis=1)
                due = self._blocks_needed(1, efficiency * self.block_size, at_least=1)
            ready = np.flatnonzero(due <= len(blocks))
            if not ready.size:
                continue
            whole = concatenate([take(block, ready) for block in blocks], axis=-1)
            whole = take(whole, (..., slice(self.run.draws)))
            summary = _reduce(diagnostics.summarise, whole.draws)
            ess, mixed = np.fmin.reduce(summary[..., _ESS], axis=1), self._mixed(summary)
            due[ready] = self._blocks_needed(len(blocks), ess, at_least=1.2 * len(blocks))
            ended = mixed | self._hopeless(len(blocks), ess, whole.divergent)
            if ended.any():
                done = ready[ended]
                outcome = (take(data, done), take(whole, ended), summary[ended], mixed[ended])
                self._record(result, active[done], *outcome)
                left = np.delete(np.arange(len(active)), done)
                active, due, data, state, blocks = take((active, due, data, state, blocks), left)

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
            state, _ = self._call(self.sampler.advance, self.model)(data, state)
            state = self._call(self.sampler.adapt)(state, for_each(left))
        return state

    def _blocks_needed(self, blocks: int, ess: np.ndarray, at_least: float) -> np.ndarray:
        """When to look next: diagnostics cost about as much as the fastest draws do."""
        growth = 1.1 * self.run.ess / np.maximum(np.nan_to_num(ess), 1)
        needed = np.clip(blocks * growth, at_least, max(8, self.run.ess / 125, 4 * blocks))
        return np.minimum(np.ceil(needed), self.most_blocks).astype(int)

    def _hopeless(self, blocks: int, ess: np.ndarray, divergent: Any) -> np.ndarray:
        """Whether the cap is reached, or running on to it could not help."""
        allowed = MOST_DIVERGENT_SHARE * self.most_blocks * self.block_size
        too_slow = (blocks >= 8) & (ess * self.most_blocks / blocks < 0.2 * self.run.ess)
        return (
            (blocks >= self.most_blocks)
            | too_slow
            | np.asarray(divergent.sum(axis=(1, 2)) > allowed)
        )

    def _mixed(self, summary: np.ndarray) -> np.ndarray:
        ess = min(LEAST_ESS, self.run.ess) if self.run.draws else self.run.ess
        mixed = (summary[..., _ESS] >= ess) & (summary[..., _RHAT] <= MOST_RHAT)
        constant = summary[..., 1] <= 1e-14 * np.abs(
            summary[..., 0]
        )  # as a correlation's diagonal is
        return (mixed | constant).all(axis=1) & ~constant.all(axis=1)

    def _record(
        self,
        result: Posterior,
        index: np.ndarray,
        data: Any,
        whole: Block,
        summary: np.ndarray,
        mixed: np.ndarray,
    ) -> None:
        chains, length = whole.divergent.shape[1:]
        divergences = np.asarray(whole.divergent.sum(axis=(1, 2)))
        status = np.where(mixed, Status.OK, Status.NOT_MIXED)
        status[divergences > MOST_DIVERGENT_SHARE * chains * length] = Status.DIVERGENT
        if whole.log_weights is not None:
            status[_reduce(_misses_a_tail, whole.log_weights)] = Status.HEAVY_TAILS
        extremes = _reduce(_extreme_draws, whole.draws)
        verdict = np.asarray(self._call(audit, self.model)(extremes, data))
        result.status[index] = np.where(verdict == Status.OK, status, verdict)
        result.summary[index] = summary
        result.divergences[index] = divergences
        if self.run.keep_draws:
            for i, place in enumerate(index):
                result.draws[place], result.latent[place] = to_host(
                    take((whole.draws, whole.latent), i)
                )


def _reduce(function: Callable[[Any], Any], batch: Any) -> np.ndarray:
    """Apply a diagnostic where the draws are, and bring its small result to the host."""
    if not on_cpu():
        return to_host(batched(function, width=1 << (len(batch) - 1).bit_length())(batch))
    step = max(1, 2**16 // batch[0].size)  # a few data sets at a time stay in the cache
    with np.errstate(all="ignore"):  # a chain that never moved gives NaN, which fails every check
        return np.concatenate([function(batch[i : i + step]) for i in range(0, len(batch), step)])


def _misses_a_tail(log_weights: Any) -> Any:
    """Whether the weights have a heavy tail, and one that reaches far enough to matter."""
    xp = log_weights.__array_namespace__()
    pooled = log_weights.reshape(*log_weights.shape[:-2], -1)
    largest = 1 / xp.exp(pooled - pooled.max(-1, keepdims=True)).sum(-1)
    return (diagnostics.pareto_k(pooled) > MOST_PARETO_K) & (largest > NEGLIGIBLE_WEIGHT)


def _extreme_draws(draws: Any) -> Any:
    """The draws at which each parameter is least and greatest, one a row."""
    xp = draws.__array_namespace__()
    pooled = draws.reshape(*draws.shape[:-2], -1)
    where = xp.concatenate([pooled.argmin(-1), pooled.argmax(-1)], axis=-1)
    return xp.take_along_axis(pooled, where[..., None, :], axis=-1).mT
