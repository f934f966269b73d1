"""Posterior summaries and convergence diagnostics, as Vehtari et al. (2021) define them.

Each function takes NumPy or JAX arrays. On a CPU, NumPy sorts ten times faster than XLA and needs
no compiling for each length of run; on an accelerator the same code runs under `jit`. The tests
compare it with BlackJAX's.
"""

import functools
import math
from typing import Any

import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import next_fast_len
from scipy.special import ndtri

STATISTICS = ("estimate", "sd", "lower", "upper", "median", "mcse", "ess_bulk", "ess_tail", "rhat")
FEW_LAGS = 16


def summarise(draws: Any, level: float = 0.95, may_lack_means: bool = False) -> Any:
    """`STATISTICS` on a last axis that replaces the draws' last two, chain and draw.

    `lower` and `upper` hold `level` of the draws between them. Nothing else depends on it.
    """
    xp = draws.__array_namespace__()
    half = draws.shape[-1] // 2
    if draws.shape[-1] % 2:
        draws = xp.concatenate([draws[..., :half], draws[..., -half:]], axis=-1)
    pooled = draws.reshape(-1, math.prod(draws.shape[-2:])).astype(xp.float64, copy=False)

    def split(values: Any) -> Any:
        return values.astype(xp.float32, copy=False).reshape(len(pooled), -1, half)

    mean = pooled.mean(-1)
    centred = pooled - mean[:, None]
    sd = xp.sqrt(xp.vecdot(centred, centred) / (pooled.shape[-1] - 1))
    # A draw is the centre for ranks, since a wild tail can drag the mean far from all the rest.
    order, scores = _rank_normalise(pooled - pooled[:, :1])
    lower, upper = _quantiles(pooled, order, ((1 - level) / 2, (1 + level) / 2))
    low, median, high = _quantiles(pooled, order, (0.05, 0.5, 0.95))
    _, folded = _rank_normalise(xp.abs(pooled - median[:, None]))
    series = scores, centred * (1 / sd[:, None]), pooled <= low[:, None], pooled >= high[:, None]
    bulk, of_mean, *tails = _ess(xp.concatenate([split(each) for each in series])).reshape(4, -1)
    rhat = xp.maximum(_rhat(split(scores)), _rhat(split(folded)))
    mcse, tail = sd / xp.sqrt(of_mean), xp.minimum(*tails)
    statistics = mean, sd, lower, upper, median, mcse, bulk, tail, rhat
    summary = xp.where(xp.isfinite(mean)[:, None], xp.stack(statistics, -1), xp.nan)
    if may_lack_means:
        first, last = _quantiles(pooled, order, (0.025, 0.975))
        summary = without_moments(summary, _lacks_mean(pooled, median, sd > (last - first) / 2))
    return summary.reshape(*draws.shape[:-2], -1)


def without_moments(summary: Any, which: Any) -> Any:
    """With NaN for the mean, SD and MCSE of the parameters that `which` marks."""
    is_moment = np.isin(STATISTICS, ("estimate", "sd", "mcse"))
    return summary.__array_namespace__().where(which[..., None] & is_moment, np.nan, summary)


def _lacks_mean(pooled: Any, median: Any, is_wild: Any) -> Any:
    """Whether the tail looks like x^(−1/k) with k near 1 or more, by Hill's estimate of k.

    A lognormal's k falls further out, so it is taken in the furthest tenth and thirtieth. A spike
    with a slab has no tail at all, so a few draws must also hold most of the sum of squares.
    """
    xp = pooled.__array_namespace__()
    if xp is np and not is_wild.any():
        return is_wild
    far, size = xp.sort(xp.abs(pooled - median[..., None]), axis=-1), pooled.shape[-1]
    for count in (1 + size // 10, 1 + size // 30):
        is_wild &= xp.log(far[..., -count:] / far[..., -count - 1, None]).mean(-1) > 0.75
    few = far[..., -max(5, size // 400) :]
    return is_wild & (xp.vecdot(few, few) > 0.65 * xp.vecdot(far, far))


def rough_efficiency(draws: Any) -> Any:
    """ESS per draw if the chains were AR(1): a cheap first guess at how long to run."""
    xp = draws.__array_namespace__()
    centred = draws.reshape(*draws.shape[:-2], -1) - draws.mean((-2, -1))[..., None]
    steps = xp.diff(draws, axis=-1).reshape(*draws.shape[:-2], -1)
    jump = xp.vecdot(steps, steps) / xp.vecdot(centred, centred) / (1 - 1 / draws.shape[-1])
    return jump / (4 - jump)


def pareto_k(log_weights: Any) -> Any:
    """The generalised Pareto shape of the largest weights, by Zhang and Stephens (2009).

    The weights' variance is finite below 0.5, and they are of little use above 0.7.
    """
    xp = log_weights.__array_namespace__()
    size = math.ceil(min(0.2 * log_weights.shape[-1], 3 * math.sqrt(log_weights.shape[-1])))
    top = xp.sort(log_weights, axis=-1)[..., -size - 1 :]
    weights = xp.exp(top - top[..., -1:])
    excess = weights[..., 1:] - weights[..., :1]
    points = 30 + int(math.sqrt(size))
    grid = 1 - np.sqrt(points / (np.arange(points) + 0.5))
    slopes = grid / (3 * excess[..., int(size / 4 + 0.5) - 1, None]) + 1 / excess[..., -1:]
    shapes = xp.log1p(-slopes[..., None] * excess[..., None, :]).mean(-1)
    profile = size * (xp.log(-slopes / shapes) - shapes - 1)
    support = xp.exp(profile - profile.max(-1, keepdims=True))
    slope = (slopes * support).sum(-1, keepdims=True) / support.sum(-1, keepdims=True)
    return (size * xp.log1p(-slope * excess).mean(-1) + 5) / (size + 10)


def _quantiles(values: Any, order: Any, probabilities: tuple[float, ...]) -> Any:
    xp, last = values.__array_namespace__(), values.shape[-1] - 1
    exact = np.round(probabilities, 15) * last
    places = np.minimum(exact.astype(int), last - 1)
    below, above = (xp.take_along_axis(values, order[:, places + step], axis=-1) for step in (0, 1))
    return (below + (exact - places) * (above - below)).T


@functools.lru_cache(maxsize=16)
def _normal_scores(size: int) -> np.ndarray:
    """Blom's scores for the ranks 1, 1.5, 2, ..., size."""
    return ndtri((np.arange(2, 2 * size + 1) / 2 - 0.375) / (size + 0.25)).astype(np.float32)


def _rank_normalise(values: Any) -> tuple[Any, Any]:
    """The order that sorts each row, and the normal score of each value's rank, ties averaged.

    Each value's last bits are given up to its index, because sorting is twice as fast as `argsort`.
    So the values should be centred.
    """
    xp, size = values.__array_namespace__(), values.shape[-1]
    spare = (1 << (size - 1).bit_length()) - 1
    tagged = (values.view(xp.int64) & ~spare) | xp.arange(size)
    tagged = xp.sort(tagged.view(xp.float64), axis=-1, stable=False).view(xp.int64)
    order, ordered = tagged & spare, tagged & ~spare
    edge = xp.ones((len(values), 1), bool)
    changes = xp.concatenate([edge, ordered[:, 1:] != ordered[:, :-1]], axis=1)
    scores = xp.take(xp.asarray(_normal_scores(size)), _first_plus_last(changes).ravel())
    # Indices into the flattened array are several times faster than `put_along_axis`.
    flat, unsorted = (order + size * xp.arange(len(order))[:, None]).ravel(), xp.zeros_like(scores)
    if xp is np:
        unsorted[flat] = scores
    else:
        unsorted = unsorted.at[flat].set(scores)
    return order, unsorted


def _first_plus_last(starts: Any) -> Any:
    """The sum of the first and last places of each element's run, given where runs start."""
    xp, (rows, size) = starts.__array_namespace__(), starts.shape
    if xp is np:  # whose running maximum is slow
        edges = np.append(np.flatnonzero(starts), starts.size)
        sums = np.repeat(edges[:-1] + edges[1:], np.diff(edges)).reshape(rows, size)
        sums -= 2 * size * np.arange(rows)[:, None] + 1
        return sums
    place, axis = xp.arange(size, dtype=xp.int32), 1
    last = lax.cummin(xp.where(xp.roll(starts, -1, axis), place, size), axis, reverse=True)
    return lax.cummax(starts * place, axis) + last


def _rhat(chains: Any) -> Any:
    xp, length = chains.__array_namespace__(), chains.shape[-1]
    means = chains.mean(-1)
    centred = chains - means[..., None]
    within = xp.vecdot(centred, centred).mean(-1) / (length - 1)
    return (means.var(-1, ddof=1) / within + (length - 1) / length) ** 0.5


def _ess(chains: Any) -> Any:
    """Effective sample size of (series, chain, draw).

    Most series need only the first few lags, and those cost a third as much as the FFT of all.
    """
    xp, length = chains.__array_namespace__(), chains.shape[-1]
    means = chains.mean(-1, keepdims=True)
    centred, between = chains - means, means.var(-2, ddof=1)
    if xp is not np or length <= FEW_LAGS:
        return _geyer(_all_lags(centred), between, chains.shape)[0]
    joined = np.zeros((*chains.shape[:-1], length + FEW_LAGS), chains.dtype)
    joined[..., :length] = centred
    shifted = sliding_window_view(joined.reshape(len(chains), -1), FEW_LAGS, axis=-1).mT
    covariance = np.vecdot(shifted[:, :1], shifted) / chains[0].size
    ess, unfinished = _geyer(covariance, between, chains.shape)
    if unfinished.any():
        covariance = _all_lags(centred[unfinished])
        ess[unfinished] = _geyer(covariance, between[unfinished], chains.shape)[0]
    return ess


def _all_lags(centred: Any) -> Any:
    """The autocovariance, averaged over chains, at an even number of lags."""
    xp, length = centred.__array_namespace__(), centred.shape[-1]
    padded = next_fast_len(2 * length, real=True)
    spectrum = xp.fft.rfft(centred, padded, norm="ortho")
    power = (spectrum.real**2 + spectrum.imag**2).mean(-2) * (padded / length)
    return xp.fft.irfft(power, padded)[..., : length - length % 2]


def _geyer(covariance: Any, between: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """The ESS by Geyer's initial monotone sequence, and whether that ran to the last lag."""
    xp, (count, length) = covariance.__array_namespace__(), shape[-2:]
    within = covariance[..., :1]
    correlation = 1 - (within * length / (length - 1) - covariance) / (within + between)
    correlation = xp.where(xp.arange(correlation.shape[-1]) == 0, 1, correlation)
    even = correlation[..., ::2]
    pairs = even + correlation[..., 1::2]
    pairs = np.minimum.accumulate(pairs, -1) if xp is np else lax.cummin(pairs, pairs.ndim - 1)
    kept = (pairs > 0).sum(-1, keepdims=True)
    next_even = xp.where(xp.arange(even.shape[-1]) == kept, xp.maximum(even, 0), 0).sum(-1)
    time = 2 * xp.maximum(pairs, 0).sum(-1) - 1 + next_even
    return count * length / xp.maximum(time, 1 / math.log10(count * length)), pairs[..., -1] > 0
