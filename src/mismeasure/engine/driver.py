"""Sample a batch of data sets, each until it converges, retrying those that do not."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from mismeasure.engine import assessment, diagnostics, stages
from mismeasure.engine.assessment import Assessment
from mismeasure.engine.base import BLOCK_LENGTH, Block, Model, PyTree, Sampler, Status
from mismeasure.engine.batching import (
    batch_size,
    batched,
    gather,
    in_chunks,
    lanes,
    on_cpu,
    progress,
    take,
    to_host,
)
from mismeasure.engine.compiling import Effort, Mapping
from mismeasure.engine.ladder import climb
from mismeasure.engine.mode import find_mode, stay_at_start

MOST_RHAT = 1.01
LEAST_ESS = 400  # for a run of fixed length to count as converged
MOST_DIVERGENT_SHARE = 0.001
BLOCKS_PER_CALL = 4
WIDEST, NARROWING = 4096, 16  # an accelerator's first calls, and how much narrower its later ones
SLOW_TAIL = 0.85  # a mean's ESS, over the smallest bulk ESS
_SD, _MCSE, _ESS, _RHAT = map(diagnostics.STATISTICS.index, ("sd", "mcse", "ess_bulk", "rhat"))


@dataclasses.dataclass(frozen=True)
class Run:
    """How long to sample: until `ess`, or for exactly `draws` per chain."""

    ess: int = 1000
    chains: int = 4
    draws: int | None = None
    warmup: int | None = None
    keep_draws: bool = False
    alone: bool = False  # one data set is all there is, so nothing is padded to a batch's width
    level: float = 0.95  # of the summaries' intervals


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
    model: Model, data: PyTree, keys: np.ndarray, samplers: Sequence[Sampler], run: Run
) -> Posterior:
    """Sample every data set with the first sampler, and those that mix badly with the next."""

    def attempt(model: Model, sturdiness: int, index: np.ndarray) -> Posterior:
        own = _Attempt(model, samplers[sturdiness], run, model.work(data), model.monitored(data))
        width = own.narrowed(own.width) if sturdiness else own.width
        batch = (data, keys) if len(index) == len(keys) else take((data, keys), index)
        return in_chunks(own, width, *batch)

    posterior, fineness = climb(model, len(keys), attempt, samplers)
    return posterior._replace(fineness=fineness)


@dataclasses.dataclass
class _Group:
    """Data sets that are sampled in step. On an accelerator they are one call's worth."""

    width: int
    data: PyTree
    state: PyTree
    kept: list[Block]
    rows: np.ndarray  # of those three, that have not finished
    places: np.ndarray  # of those rows in the chunk
    due: np.ndarray  # how many blocks each should have when it is next assessed
    blocks: int = 0
    warming: int = 0  # blocks of warm-up left

    def part(self, which: slice | np.ndarray) -> "_Group":
        rows, places, due = take((self.rows, self.places, self.due), which)
        return dataclasses.replace(self, rows=rows, places=places, due=due)

    def packed(self, width: int) -> "_Group":
        data, state, kept = gather((self.data, self.state, self.kept), self.rows, width)
        rows = np.arange(len(self.rows))
        return dataclasses.replace(self, width=width, data=data, state=state, kept=kept, rows=rows)


@dataclasses.dataclass(frozen=True)
class _Attempt:
    """One sampler's try at one chunk of data sets.

    The width of each call that a data set is in, and the lengths at which it is assessed, depend
    on nothing but its own draws.
    """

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
        return self._lanes(self.sampler.widest if on_cpu() else WIDEST)

    def _lanes(self, most: int) -> int:
        return 1 if self.run.alone else lanes(self.work * self.block_size // 4, most)

    def narrowed(self, width: int) -> int:
        """For the few data sets that need more than the usual."""
        return width if on_cpu() or self.sampler.sequential else max(1, width // NARROWING)

    @property
    def most_blocks(self) -> int:
        if self.run.draws:
            return math.ceil(self.run.draws / BLOCK_LENGTH)
        # R-hat needs about as many draws as an ESS of 1,000, however little is asked for.
        return math.ceil(max(self.run.ess, 1000) * self.sampler.draws_per_ess / self.block_size)

    @property
    def thinning(self) -> int:
        return 1 if self.run.draws else self.sampler.thinning

    @property
    def warmup_blocks(self) -> int:
        if self.run.warmup is None:
            return self.sampler.warmup_blocks * self.sampler.thinning // self.thinning
        return max(1, math.ceil(self.run.warmup / (BLOCK_LENGTH * self.thinning)))

    @property
    def audits(self) -> bool:
        return type(self.model).audit is not Model.audit

    def _cost(self, stage: Callable[..., PyTree]) -> int:
        """A stage's work, as `Effort.worth` counts it. A batch's code is run many times over."""
        if not self.run.alone:
            return (self.work + 500) * (2**11 if stage is stages.run else 30)
        if stage is stages.run:  # a chain's own steps cost something, however light the model
            return 80 * (self.work + 400 * self.sampler.sequential)
        return self.work * (30 if stage is stages.begin else 2)

    def _call(self, function: Callable[..., PyTree], *static: Hashable, width: int) -> batched:
        effort = Effort.worth(self._cost(function), self.run.alone)
        # A block of proposals fills a core's vectors by itself.
        in_turn = on_cpu() and not self.sampler.sequential
        if in_turn and function is not stages.run and width == self.sampler.widest:
            width *= 4  # their results are far smaller
        mapping, alone = Mapping.IN_TURN if in_turn else Mapping.TOGETHER, self.run.alone
        return batched(
            function, *static, width=width, effort=effort, alone=alone, stay=True, mapping=mapping
        )

    def __call__(self, width: int, data: PyTree, keys: np.ndarray) -> Posterior:
        size, sampler = len(keys), self.sampler
        tuning, thinning = np.full(size, sampler.tuning), np.full(size, self.thinning)
        data, *settings = gather((data, keys, tuning, thinning), np.arange(size), width)
        locate = find_mode if sampler.from_mode else stay_at_start
        begin = self._call(
            stages.begin, locate, sampler.start, self.model, self.run.chains, width=width
        )

        auditor = self._call(stages.audit, self.model, width=width)

        def audit(reported: PyTree) -> np.ndarray:
            return to_host(auditor(reported, data))[:size]

        with progress(None, "draws", shown=self.run.alone) as bar:
            if shapes := begin.ahead(data, *settings):
                if self.model.refined():
                    auditor.ahead(shapes[2], data)
                counts = np.zeros((size, 3), int)
                self._runner(width).ahead(
                    data, shapes[0], counts, is_certain=not self.model.refined()
                )
            state, status, probes = begin(data, *settings)
            parameters = probes.shape[-1]
            result = self._blank(np.array(status)[:size], parameters)
            if self.model.refined():  # then a look around the mode may save a wasted run
                coarse = audit(probes) == Status.INEXACT
                result.status[coarse & (result.status == Status.OK)] = Status.INEXACT
            active = np.flatnonzero(result.status == Status.OK)
            if not active.size:
                return result
            extremes = np.zeros((len(status), 2 * parameters * self.audits, parameters))
            due = np.full(len(active), self.most_blocks)
            group = _Group(width, data, state, [], active, active, due, 0, self.warmup_blocks)
            self._sample(group, result, extremes, bar)
            if self.audits:
                verdict = audit(extremes)
                allowed = [Status.OK] if sampler.hasty else [Status.OK, Status.FUNNEL]
                faulted = active[~np.isin(verdict[active], allowed)]
                result.status[faulted] = verdict[faulted]
        return result

    def _sample(self, first: _Group, result: Posterior, extremes: np.ndarray, bar: tqdm) -> None:
        """Add blocks of draws, recording each data set and dropping it as it finishes."""
        groups = [first.packed(first.width) if on_cpu() else first]
        if not self.run.draws:
            self._guess_lengths(groups[0], bar)
        usual, narrow = (
            self._rounded(2 * self.run.ess / self.block_size),
            self.narrowed(first.width),
        )
        while groups:
            group = groups.pop()
            narrows = group.width > narrow and not self.run.draws
            due = int(group.due.min())
            self._advance(group, min(due, int(usual)) if narrows else due, bar)
            group = group.part(~self._review(group, result, extremes))
            if narrows and group.blocks >= usual:
                starts = range(0, len(group.rows), narrow)
                groups += [group.part(slice(i, i + narrow)).packed(narrow) for i in starts]
            elif group.rows.size:
                groups.append(group.packed(group.width) if on_cpu() else group)

    def _guess_lengths(self, group: _Group, bar: tqdm) -> None:
        fewest = min(self._room(group.width), 1.1 * self.run.ess / self.block_size)
        self._advance(group, int(self._rounded(fewest)), bar)
        efficiency = assessment.rough_efficiency(group.kept, group.rows)[:, self.monitored]
        # It errs low, since a look that comes too soon costs more than a block too many.
        ess = 0.96 * np.fmin.reduce(efficiency, axis=1) * group.blocks * self.block_size
        due = self._blocks_needed(group.blocks, ess, at_least=group.blocks)
        group.due = np.maximum(due, self._rounded(self.sampler.least_blocks))

    def _room(self, width: int) -> int:
        """Blocks in a call. One data set at a time is slow work, and Ctrl-C waits for a call."""
        return 1 if width == 1 else BLOCKS_PER_CALL

    def _runner(self, width: int) -> batched:
        static = self.sampler.advance, self.sampler.adapt, self.model, self._room(width)
        return self._call(stages.run, *static, width=width)

    def _advance(self, group: _Group, blocks: int, bar: tqdm) -> None:
        room, sampler, run = self._room(group.width), self.sampler, self._runner(group.width)
        while group.blocks < blocks:
            warming = min(group.warming, room)
            spare = room - warming if room == 1 else room * (warming == group.warming)
            new = min(blocks - group.blocks, spare)
            adapting = group.warming + (sampler.refits - group.blocks) * (self.run.warmup is None)
            counts = np.tile([warming + new, warming, adapting], (batch_size(group.state), 1))
            group.state, block = run(group.data, group.state, counts)
            group.blocks, group.warming = group.blocks + new, group.warming - warming
            if new:
                group.kept.append(block if new == room else _first(block, new / room))
                bar.update(new * self.block_size)

    def _review(self, group: _Group, result: Posterior, extremes: np.ndarray) -> np.ndarray:
        """Assess the data sets that are due, record those that have ended, and say which have."""
        blocks, ended = group.blocks, group.due <= group.blocks
        if not ended.any():
            return ended
        found = assessment.assess(
            group.kept,
            group.rows[ended],
            self.run.draws,
            self.run.level,
            self.audits,
            self.model.may_lack_means,
        )
        ess = np.fmin.reduce(found.summary[:, self.monitored, _ESS], axis=1)
        group.due[ended] = self._blocks_needed(blocks, ess, at_least=1.2 * blocks)
        over = self._mixed(found.summary) | self._hopeless(blocks, ess, found.divergences)
        ended[ended] = over
        if over.any():
            self._record(result, extremes, group.part(ended), take(found, over))
        return ended

    def _blank(self, status: np.ndarray, parameters: int) -> Posterior:
        size = len(status)
        return Posterior(
            summary=np.full((size, parameters, len(diagnostics.STATISTICS)), np.nan),
            status=status,
            sampler=np.array([self.sampler.name], object).repeat(size),
            fineness=np.zeros(size, int),
            divergences=np.zeros(size, int),
            draws=np.full(size, None, object),
            latent=np.full(size, None, object),
        )

    def _blocks_needed(self, blocks: int, ess: np.ndarray, at_least: float) -> np.ndarray:
        """When to look next: diagnostics cost about as much as the fastest draws do."""
        growth = self.run.ess / np.maximum(np.nan_to_num(ess), 1)
        most = max(8, self.run.ess / 125, 4 * blocks)
        return self._rounded(np.clip(blocks * growth, at_least, most))

    def _rounded(self, blocks: float | np.ndarray) -> np.ndarray:
        """Up to a power of two on an accelerator, where each length of run is compiled."""
        if not on_cpu():
            blocks = 2 ** np.ceil(np.log2(np.maximum(blocks, BLOCKS_PER_CALL)))
        return np.minimum(np.ceil(blocks), self.most_blocks).astype(int)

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
        constant = summary[..., _SD] <= 1e-14 * np.abs(summary[..., 0])
        return (mixed | constant).all(axis=1) & ~constant.all(axis=1)

    def _has_slow_tail(self, summary: np.ndarray) -> np.ndarray:
        """Whether some mean mixes more slowly than any parameter's ranks do.

        Chains that linger in a tail find it too narrow for their steps, and never reach its far
        end. That need cause no divergence, and R-hat and the bulk ESS look best when it is missed.
        """
        summary = summary[:, self.monitored]
        with np.errstate(all="ignore"):
            of_means = np.fmin.reduce((summary[..., _SD] / summary[..., _MCSE]) ** 2, axis=1)
        return of_means < SLOW_TAIL * np.fmin.reduce(summary[..., _ESS], axis=1)

    def _record(
        self, result: Posterior, extremes: np.ndarray, group: _Group, found: Assessment
    ) -> None:
        places = group.places
        draws = self.run.chains * (self.run.draws or group.blocks * BLOCK_LENGTH)
        status = np.where(self._mixed(found.summary), Status.OK, Status.NOT_MIXED)
        if self.sampler.hasty and self.sampler.sequential:
            status[(status == Status.OK) & self._has_slow_tail(found.summary)] = Status.HEAVY_TAILS
        status[found.divergences > MOST_DIVERGENT_SHARE * draws] = Status.DIVERGENT
        status[found.misses_a_tail] = Status.HEAVY_TAILS
        result.status[places], result.summary[places] = status, found.summary
        result.divergences[places] = found.divergences
        if self.audits:
            extremes[places] = found.extremes
        if self.run.keep_draws:
            whole = assessment.joined(to_host(group.kept), group.rows, self.run.draws)
            for i, place in enumerate(places):
                result.draws[place], result.latent[place] = take((whole.draws, whole.latent), i)


def _first(block: Block, share: float) -> Block:
    return jax.tree.map(lambda each: each[..., : round(share * each.shape[-1])], block)
