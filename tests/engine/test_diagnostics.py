import jax
import numpy as np
import pytest
from blackjax import diagnostics as reference
from scipy import signal, stats

from mismeasure.engine import diagnostics


def chains(kind):
    noise = np.random.default_rng(1).standard_t(5, size=(4, 600))
    if kind == "sticky":  # repeats, as an independence sampler makes
        held = np.maximum.accumulate(np.arange(600) * (noise[::-1] > 0.3), axis=1)
        return np.take_along_axis(noise, held, axis=1)
    if kind == "apart":
        return noise + np.arange(4)[:, None] * 0.05
    return signal.lfilter([1], [1, {"slow": -0.9, "antithetic": 0.5}[kind]], noise)


@pytest.mark.parametrize("kind", ["slow", "antithetic", "sticky", "apart"])
@pytest.mark.parametrize("on_device", [False, True])
def test_summaries_match_blackjax_and_numpy(kind, on_device, float64):
    draws = chains(kind)
    summarise = jax.jit(diagnostics.summarise) if on_device else diagnostics.summarise
    halves = draws.reshape(8, -1)
    expected = [
        draws.mean(),
        draws.std(ddof=1),
        *np.quantile(draws, [0.025, 0.975, 0.5]),
        draws.std(ddof=1) / np.sqrt(reference.effective_sample_size(halves)),
        reference.ess_bulk(draws),
        reference.ess_tail(draws),
        reference.rhat(draws),
    ]
    np.testing.assert_allclose(summarise(draws[None])[0], expected, rtol=1e-4)


@pytest.mark.parametrize("shape", [0.2, 0.5, 0.9])
def test_pareto_k_recovers_a_known_shape(shape):
    weights = stats.genpareto(shape).rvs((200, 4000), random_state=0)
    estimates = diagnostics.pareto_k(np.log(weights))
    # Its prior pulls by 10 / (190 + 10) of the way to 0.5.
    assert estimates.mean() == pytest.approx(0.95 * shape + 0.025, abs=4 * stats.sem(estimates))


@pytest.mark.parametrize("level", [0.5, 0.9, 0.99, 1 - 1e-16])
def test_a_level_moves_the_interval_and_nothing_else(level):
    rng = np.random.default_rng(0)
    draws = np.stack([rng.normal(size=(4, 500)), rng.standard_cauchy((4, 500))])
    usual, found = (
        diagnostics.summarise(draws, 0.95, True),
        diagnostics.summarise(draws, level, True),
    )
    ends = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=(1, 2))
    np.testing.assert_allclose(found[:, 2:4], ends.T)
    np.testing.assert_array_equal(np.delete(found, [2, 3], 1), np.delete(usual, [2, 3], 1))
    assert np.isnan(found[:, 0]).tolist() == [False, True]
