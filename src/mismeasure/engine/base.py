"""What the engine asks of a model and of a sampler, and what it says about each data set."""

import dataclasses
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

if TYPE_CHECKING:
    from mismeasure.engine.mode import Mode

BLOCK_LENGTH = 128  # draws per chain from one step of a sampler

PyTree: TypeAlias = Any  # arrays, nested in tuples, dicts and registered classes


class Status(enum.IntEnum):
    """How a fit ended. It is a number so that it survives `vmap`."""

    OK = 0
    NOT_MIXED = enum.auto()
    DIVERGENT = enum.auto()
    HEAVY_TAILS = enum.auto()
    INEXACT = enum.auto()
    RUNAWAY = enum.auto()
    NO_MODE = enum.auto()
    NOT_FINITE = enum.auto()
    NO_VARIANCE = enum.auto()
    FUNNEL = enum.auto()

    def __str__(self) -> str:
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Status.OK: "ok",
    Status.NOT_MIXED: "not converged: ESS too low or R-hat above 1.01",
    Status.DIVERGENT: "not converged: divergent transitions",
    Status.HEAVY_TAILS: "not converged: the sampler misses a tail of the posterior",
    Status.INEXACT: "not converged: the finest quadrature is still too coarse",
    Status.RUNAWAY: "runaway slope: the data set no upper limit on its size",
    Status.NO_MODE: "no finite estimate: separation, or a parameter at the edge of its range",
    Status.NOT_FINITE: "failed: the log-density is not finite",
    Status.NO_VARIANCE: "failed: a variance was estimated as negative",
    Status.FUNNEL: "not converged: the posterior has a funnel, which needs sampler='auto' or 'hmc'",
}


class Model:
    """A log-density over unconstrained coordinates, each of a size near 1.

    A model is the key of its compiled code, so it is hashable and holds no numbers. Those are in
    `data`, a pytree for one data set.
    """

    may_lack_means = False  # if so, a mean is withheld when the draws' tail is too heavy for one

    def start(self, data: PyTree) -> Array:
        """Coordinates at which the density is finite."""
        raise NotImplementedError

    def known_mode(self, data: PyTree) -> "Mode | None":
        """What a search of the model's own has found. The engine then makes none."""
        return None

    def log_density(self, position: Array, data: PyTree) -> Array:
        raise NotImplementedError

    def report(self, position: Array, data: PyTree) -> Array:
        """The parameters that users see, as one vector."""
        raise NotImplementedError

    def monitored(self, data: PyTree) -> slice | np.ndarray:
        """Which of those must converge. A mixture's components, for one, need not."""
        return slice(None)

    def latent(self, position: Array, data: PyTree) -> Array | None:
        """Further quantities, whose draws NUTS keeps thinned, and which need not converge."""
        return None

    def work(self, data: PyTree) -> int:
        """Roughly how many numbers one evaluation holds. Only trailing axes may be looked at."""
        raise NotImplementedError

    def audit(self, reported: Array, data: PyTree) -> Array:
        """A `Status` for what the model alone can tell from extreme draws, given one a row.

        `FUNNEL` rules out the hasty samplers, whose own checks cannot see a thin, distant tail.
        """
        return jnp.asarray(Status.OK)

    def is_proper(self, data: PyTree) -> bool:
        """Whether the density surely integrates, so that it can be sampled without a mode."""
        return False

    def refined(self) -> Self | None:
        """The same model computed more exactly, if there is one."""
        return None


class Block(NamedTuple):
    """Draws for one data set."""

    draws: Array  # (parameter, chain, draw), as the model reports them
    divergent: Array  # (chain, draw)
    log_weights: Array | None = None  # (chain, draw), of an independence sampler's proposals
    latent: Array | None = None  # (..., chain, any number of draws)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Three pure functions of one data set, and the settings that need no compiling."""

    name: str
    start: Callable[..., PyTree]  # (model, chains, data, mode, key, tuning, thinning) -> state
    advance: Callable[..., tuple[PyTree, Block]]  # (model, data, state) -> state, block
    adapt: Callable[..., PyTree]  # (state, blocks still to adapt to) -> state
    tuning: float  # the function `start` says what it means
    warmup_blocks: int
    draws_per_ess: int  # the cap: it gives up after this many kept draws per ESS asked for
    refits: int = 0  # kept blocks that it still adapts to, unless the user sets the warm-up
    least_blocks: int = 1  # to keep, since a run looks best before it has met a rare tail
    thinning: int = 1
    hasty: bool = False  # it is tuned to the bulk, so it leaves a hard tail to a later sampler
    from_mode: bool = True  # else it starts at the model's start, knowing nothing of its shape
    widest: int = 16  # data sets per call on a CPU
    sequential: bool = True  # each draw waits for the last, so a narrower call ends no sooner
