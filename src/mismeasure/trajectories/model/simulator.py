"""Draw a cohort's test results from the model."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mismeasure.trajectories.model.density import triangle


def simulate_kinetics(
    key: Array,
    *,
    subjects: int,
    times: ArrayLike,
    peak: ArrayLike = 6.0,
    rise: ArrayLike = 3.0,
    fall: ArrayLike = 8.0,
    peak_sd: ArrayLike = 0.2,
    rise_sd: ArrayLike = 0.4,
    fall_sd: ArrayLike = 0.3,
    peak_time_sd: ArrayLike = 2.0,
    sigma: ArrayLike = 0.7,
    false_positive: ArrayLike = 0.02,
    false_negative: ArrayLike = 0.02,
    false_positive_mean: ArrayLike = 1.5,
    lod: ArrayLike = 0.0,
    baseline: ArrayLike = 0.0,
) -> dict[str, Array]:
    """Test results on the log scale, one row a test, with non-detects equal to `lod`.

    `times` and `lod` broadcast to (subject, test). `peak`, `rise` and `fall` may have one median
    for each subject, which is how covariates act. Peak times are Normal(0, `peak_time_sd`). The
    defaults resemble SARS-CoV-2, in days and log10 copies.

    The columns are `subject`, `time`, `value` and `lod`, and then the truth: `curve`,
    `false_positive` and `false_negative` (whether the result came from that part of the mixture),
    and each subject's `peak`, `rise`, `fall` and `peak_time`. It works under `jit` and `vmap`.
    """
    traits_key, noise_key, kind_key, false_key = jax.random.split(key, 4)
    scores = jax.random.normal(traits_key, (4, subjects))
    own = {
        "peak": peak * jnp.exp(peak_sd * scores[0]),
        "rise": rise * jnp.exp(rise_sd * scores[1]),
        "fall": fall * jnp.exp(fall_sd * scores[2]),
        "peak_time": peak_time_sd * scores[3],
    }
    own = {name: each[:, None] for name, each in own.items()}
    time = jnp.asarray(times, float)
    curve = baseline + triangle(time, **own)

    kind = jax.random.uniform(kind_key, curve.shape)
    added, lost = kind < false_positive, 1 - kind <= false_negative
    true = jnp.maximum(curve + sigma * jax.random.normal(noise_key, curve.shape), lod)
    false = lod + false_positive_mean * jax.random.exponential(false_key, curve.shape)
    columns = {
        "subject": jnp.arange(subjects)[:, None],
        "time": time,
        "value": jnp.where(added, false, jnp.where(lost, lod, true)),
        "lod": lod,
        "curve": curve,
        "false_positive": added,
        "false_negative": lost,
        **own,
    }
    return {name: jnp.broadcast_to(each, curve.shape).ravel() for name, each in columns.items()}
