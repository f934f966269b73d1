"""The built-in studies. Each is an ordinary `Study`, to copy and change."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from scipy.special import gammainccinv

from mismeasure.studies.study import Study

ROMANN_PRIORS = {"coefficients": "flat", "variances": "InverseGamma(0.5, 0.5)"}
AS_WRITTEN = {"as_written": True}  # these compare exact models, some of them wrong on purpose


def simulate_linear(key: Array, m: int, error_sd: float) -> dict[str, Array]:
    """Romann's (2008) design: 250 rows, of which the first `m` have the true value."""
    z, exposure, error, residual = jax.random.normal(key, (4, 250))
    x = 0.75 * z + 0.4375**0.5 * exposure
    return {
        "y": 0.5 * x + 0.25 * z + residual,
        "w": x + error_sd * error,
        "z": z,
        "x": jnp.where(jnp.arange(250) < m, x, jnp.nan),
    }


_VALIDATED = {"formula": "y ~ me(w, reference=x) + z", **AS_WRITTEN}

VALIDATION = Study(
    simulate=simulate_linear,
    scenarios={"m": [10, 50], "error_sd": [0.5, 1.5]},
    analyses={
        "naive": _VALIDATED | {"method": "naive"},
        "calibration": _VALIDATED | {"method": "calibration"},
        "simex": _VALIDATED | {"method": "simex"},
        "simex-bootstrap": {**_VALIDATED, "method": "simex", "options": {"interval": "bootstrap"}},
        "bayes": {**_VALIDATED, "priors": ROMANN_PRIORS},
    },
    truth=lambda m, error_sd: {"w": 0.5, "error_sd[w]": error_sd},
    replicates=100,
)


def _error_sd(shape: int, at: str) -> float:
    """τ, with τ² at this percentile, or the mode, of InverseGamma(shape, (shape + 1) / 4)."""
    return 0.5 if at == "mode" else ((shape + 1) / 4 / gammainccinv(shape, int(at) / 100)) ** 0.5


def _believing(shape: int, at: str) -> dict[str, Any]:
    belief = {"error_var[w]": f"InverseGamma({shape}, {(shape + 1) / 4})"}
    return {"formula": "y ~ me(w) + z", "priors": ROMANN_PRIORS | belief, **AS_WRITTEN}


PRIOR_SENSITIVITY = Study(
    simulate=lambda key, shape, at: simulate_linear(key, 0, _error_sd(shape, at)),
    scenarios={
        "shape": [50, 20, 10, 5, 3],
        "at": ["5", "10", "25", "50", "75", "90", "95", "mode"],
    },
    analyses={
        "naive": {"formula": "y ~ me(w) + z", "method": "naive", **AS_WRITTEN},
        "bayes": _believing,
    },
    truth=lambda shape, at: {"w": 0.5, "error_sd[w]": _error_sd(shape, at)},
    replicates=50,
)


def simulate_logistic(key: Array, error_sd: float, n: int = 1615) -> dict[str, Array]:
    """Like Framingham: two readings of log(blood pressure − 50), age, and about 8% cases."""
    covariates, outcome = jax.random.split(key)
    age, exposure, first, second = jax.random.normal(covariates, (4, n))
    age = 46 + 8.6 * age
    x = 4.08 + 0.0062 * age + 0.19 * exposure
    return {
        "y": jax.random.bernoulli(outcome, jax.nn.sigmoid(-13.6 + 2.0 * x + 0.049 * age)),
        "w1": x + error_sd * first,
        "w2": x + error_sd * second,
        "age": age,
    }


LOGISTIC = Study(
    simulate=simulate_logistic,
    scenarios={"error_sd": [0.113, 0.27]},
    analyses={
        method: {
            "formula": "y ~ me(w1, w2, name='w') + age",
            "family": "binomial",
            "method": method,
            **AS_WRITTEN,
        }
        for method in ("naive", "calibration", "simex", "bayes")
    },
    truth=lambda error_sd: {"w": 2.0, "age": 0.049, "error_sd[w]": error_sd},
    replicates=100,
)


def simulate_survival(key: Array, censored: float, n: int = 100) -> dict[str, Array]:
    """Two arms of Weibull times, of which a share `censored` is censored at random."""
    event, leaving = jax.random.exponential(key, (2, n))
    treated = jnp.arange(n) % 2
    # Leaving has a hazard in proportion to the event's, so it comes first with just that chance.
    leaving = leaving * (1 - censored) / censored if censored else jnp.inf
    time = jnp.exp(2 + 0.5 * treated) * jnp.minimum(event, leaving) ** (1 / 1.5)
    return {"time": time, "event": event <= leaving, "treated": treated}


SURVIVAL = Study(
    simulate=simulate_survival,
    scenarios={"censored": [0.0, 0.3, 0.6, 0.85]},
    analyses={
        "ignoring": {
            "formula": "time ~ treated",
            "family": "weibull",
            "method": "ml",
            **AS_WRITTEN,
        },
        "ml": {"formula": "Surv(time, event) ~ treated", "method": "ml", **AS_WRITTEN},
        "bayes": {"formula": "Surv(time, event) ~ treated", **AS_WRITTEN},
    },
    truth={"treated": 0.5, "Intercept": 2.0, "shape": 1.5},
    replicates=500,
)
