"""Posterior summaries and convergence diagnostics, as Vehtari et al. (2021) define them.

Each function takes NumPy or JAX arrays. On a CPU, NumPy sorts ten times faster than XLA and needs
no compiling for each length of run; on an accelerator the same code runs under `jit`. The tests
compare it with BlackJAX's.
"""

import functools
import math
from typing import Any

import numpy as np
from scipy.fft import next_fast_len
from scipy.special import ndtri

STATISTICS = ("estimate", "sd", "lower", "upper", "median", "mcse", "ess_bulk", "ess_tail", "rhat")


def summarise(draws: Any) -> Any:
    """`STATISTICS` on a last axis that replaces the draws' last two, chain and draw."""
    xp = draws.__array_namespace__()
    half = draws.shape[-1] // 2
    if draws.shape[-1] % 2:
        draws = xp.concatenate([draws[..., :half], draws[..., -half:]], axis=-1)
    pooled = draws.reshape(*draws.shape[:-2], -1)

    def split(values: Any) -> Any:
        return values.astype(xp.float32).reshape(*pooled.shape[:-1], -1, half)

    ordered, scores = _rank_normalise(pooled)
    lower, low, median, high, upper = _quantiles(ordered, (0.025, 0.05, 0.5, 0.95, 0.975))
    _, folded = _rank_normalise(xp.abs(pooled - median[..., None]))
    mean, sd = pooled.mean(-1), pooled.std(-1, ddof=1)
    mcse = sd / xp.sqrt(_ess(split((pooled - mean[..., None]) / sd[..., None])))
    ess_tail = xp.minimum(
        _ess(split(pooled <= low[..., None])), _ess(split(pooled >= high[..., None]))
    )
    rhat = xp.maximum(_rhat(split(scores)), _rhat(split(folded)))
    return xp.stack([mean, sd, lower, upper, median, mcse, _ess(split(scores)), ess_tail, rhat], -1)


def rough_efficiency(draws: Any) -> Any:
    """ESS per draw if the chains were AR(1): a cheap first guess at how long to run."""
    xp = draws.__array_namespace__()
    jump = xp.mean(xp.diff(draws, axis=-1) ** 2, axis=(-2, -1)) / xp.var(draws, axis=(-2, -1))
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


def _quantiles(ordered: Any, probabilities: tuple[float, ...]) -> list[Any]:
    places = [divmod(p * (ordered.shape[-1] - 1), 1) for p in probabilities]
    return [
        ordered[..., int(i)] + part * (ordered[..., int(i) + 1] - ordered[..., int(i)])
        for i, part in places
    ]


@functools.lru_cache(maxsize=16)
def _normal_scores(size: int) -> np.ndarray:
    """Blom's scores for the ranks 1, 1.5, 2, ..., size."""
    return ndtri((np.arange(2, 2 * size + 1) / 2 - 0.375) / (size + 0.25)).astype(np.float32)


def _rank_normalise(values: Any) -> tuple[Any, Any]:
    """The values sorted, and the normal score of each one's rank, with ties averaged."""
    xp, size = values.__array_namespace__(), values.shape[-1]
    # Indices into the flattened array are several times faster than `take_along_axis`.
    order = xp.argsort(values, axis=-1, stable=False).reshape(-1, size)
    order = (order + size * xp.arange(len(order))[:, None]).ravel()
    ordered = values.ravel()[order].reshape(-1, size)
    place = xp.arange(size, dtype=xp.int32)
    edge = xp.ones((len(ordered), 1), bool)
    changes = xp.concatenate([edge, ordered[:, 1:] != ordered[:, :-1], edge], axis=1)
    before = xp.maximum.accumulate(changes[:, :-1] * place, axis=1)
    after = xp.maximum.accumulate(changes[:, :0:-1] * place, axis=1)[:, ::-1]
    scores = xp.take(xp.asarray(_normal_scores(size)), (before + (size - 1) - after).ravel())
    unsorted = xp.empty_like(scores)
    if xp is np:
        unsorted[order] = scores
    else:
        unsorted = unsorted.at[order].set(scores)
    return ordered.reshape(values.shape), unsorted.reshape(values.shape)


def _rhat(chains: Any) -> Any:
    length = chains.shape[-1]
    between, within = chains.mean(-1).var(-1, ddof=1), chains.var(-1, ddof=1).mean(-1)
    return (between / within + (length - 1) / length) ** 0.5


def _ess(chains: Any) -> Any:
    """Effective sample size, by Geyer's initial monotone sequence."""
    xp = chains.__array_namespace__()
    count, length = chains.shape[-2:]
    means = chains.mean(-1, keepdims=True)
    padded = next_fast_len(2 * length, real=True)
    spectrum = xp.fft.rfft(chains - means, padded, norm="ortho")
    power = (spectrum.real**2 + spectrum.imag**2).mean(-2) * (padded / length)
    covariance = xp.fft.irfft(power, padded)[..., : length - length % 2]
    within = covariance[..., :1]
    shortfall = within * length / (length - 1) - covariance
    correlation = 1 - shortfall / (within + means.var(-2, ddof=1))
    correlation = xp.where(xp.arange(correlation.shape[-1]) == 0, 1, correlation)
    even = correlation[..., ::2]
    pairs = xp.minimum.accumulate(even + correlation[..., 1::2], axis=-1)
    kept = (pairs > 0).sum(-1, keepdims=True)
    next_even = xp.where(xp.arange(even.shape[-1]) == kept, xp.maximum(even, 0), 0).sum(-1)
    time = 2 * xp.maximum(pairs, 0).sum(-1) - 1 + next_even
    return count * length / xp.maximum(time, 1 / math.log10(count * length))
