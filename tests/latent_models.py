"""Each kind of error as a NumPyro model with a latent true value per row.

They share no code with the package. Run forwards they simulate; given data they are the reference.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist

ROWS, VALIDATED, LIMIT = 96, 24, -0.2
TERMS = {
    "replicates": "me(w, w2)",
    "per-row": "me(w, sd=s)",
    "berkson": "me(w, reference=x, error='berkson')",
    "multiplicative": "me(w, w2, error='multiplicative')",
    "calibrated": "me(w, reference=x, error='calibrated')",
    "limit": f"me(w, w2, lod={LIMIT})",
    "interaction": "me(w, w2) + me(w, w2):z",
    "square": "me(w, w2) + I(me(w, w2)**2)",
    "several": f"me(w, sd=0.5, lod={LIMIT}) + me(v, sd=0.4)",
    "misclassified": "mc(w, reference=x)",
    "shifts": f"me(w, w2, shifts=True, lod={LIMIT})",
    "levels": "me(w, w2, reference=x, error='calibrated', by=half)",
}
OUTCOMES = {
    "gaussian": "y ~ z",
    "binomial": "y ~ z",
    "poisson": "y ~ z + offset(log(years))",
    "negative_binomial": "y ~ z + offset(log(years))",
    "weibull": "Surv(y, event, entry=entry) ~ z",
}
INDEX = np.arange(ROWS)
Z, YEARS, ENTRY = np.sin(INDEX * 2.4) * 1.4, 1 + INDEX % 3.0, 0.2 * (INDEX % 2)
ROW_SD = np.array([0.0, 0.3, 0.8, 0.5])[INDEX % 4]
FOLLOW_UP, HALF = 2.0, INDEX // 2 % 2


def priors(kind, family):
    slope, spread = dist.Normal(0.0, 0.4), dist.LogNormal(-0.7, 0.2)
    chosen = {"Intercept": slope, "z": slope, "w": dist.Normal(0.5, 0.3)}
    chosen |= {
        "gaussian": {"sigma": spread},
        "weibull": {"shape": dist.LogNormal(0.3, 0.15)},
        "negative_binomial": {"theta": dist.LogNormal(0.7, 0.3)},
    }.get(family, {})
    chosen |= {"interaction": {"w:z": slope}, "square": {"I(w ** 2)": slope}}.get(kind, {})
    if kind != "berkson":
        chosen |= {
            "exposure[w, Intercept]": dist.Normal(0.1, 0.1),
            "exposure[w, z]": dist.Normal(0.2, 0.1),
        }
    if kind == "misclassified":
        return chosen | {
            "sensitivity[w]": dist.Beta(16.0, 3.0),
            "specificity[w]": dist.Beta(12.0, 3.0),
        }
    if kind != "berkson":
        chosen["exposure_sd[w]"] = spread
    if kind not in ("per-row", "several"):
        chosen["error_sd[w]"] = dist.LogNormal(-0.9, 0.2)
    if kind in ("calibrated", "levels"):
        chosen |= {
            "calibration[w, Intercept]": slope,
            "calibration[w, slope]": dist.Normal(0.8, 0.15),
            "calibration[w, z]": slope,
        }
    if kind == "shifts":
        chosen["shift[w, 2]"] = slope
    if kind == "levels":
        of_error = [name for name in chosen if name.startswith(("error_sd", "calibration"))]
        for name in of_error:
            chosen |= dict.fromkeys([f"{name[:-1]}, half={k}]" for k in (0, 1)], chosen.pop(name))
    if kind == "several":
        chosen |= {
            "v": slope,
            "exposure[v, Intercept]": slope,
            "exposure[v, z]": slope,
            "exposure_sd[v]": spread,
        }
    return chosen


def analysis(kind, family):
    return {
        "formula": f"{OUTCOMES[family]} + {TERMS[kind]}",
        "family": family,
        "as_written": True,
        "priors": priors(kind, family),
    }


def parameters(kind, family):
    drawn = {name: numpyro.sample(name, prior) for name, prior in priors(kind, family).items()}
    if kind == "several":
        drawn["exposure_corr[w, v]"] = numpyro.sample(
            "exposure_corr[w, v]", dist.Uniform(-1.0, 1.0)
        )
    return drawn


def _exposure_mean(p, name="w"):
    return p[f"exposure[{name}, Intercept]"] + p[f"exposure[{name}, z]"] * Z


def _predictor(p, x, v=0.0):
    extras = p.get("w:z", 0) * x * Z + p.get("I(w ** 2)", 0) * x**2 + p.get("v", 0) * v
    return p["Intercept"] + p["z"] * Z + p["w"] * x + extras


def _by_row(p, name, otherwise):
    if f"{name[:-1]}, half=0]" in p:
        return jnp.where(HALF, p[f"{name[:-1]}, half=1]"], p[f"{name[:-1]}, half=0]"])
    return p.get(name, otherwise)


def _reading_mean(p, x, name):
    bias = _by_row(p, "calibration[w, Intercept]", 0) + _by_row(p, "calibration[w, z]", 0) * Z
    shift = p.get("shift[w, 2]", 0) * (name == "w2")
    return bias + _by_row(p, "calibration[w, slope]", 1) * x + shift


def _second_truth(p, standard, own):
    correlation = p["exposure_corr[w, v]"]
    mixed = correlation * standard + jnp.sqrt(1 - correlation**2) * own
    return _exposure_mean(p, "v") + p["exposure_sd[v]"] * mixed


def simulate(key, kind, family):
    """(parameters, data), with the parameters drawn from their priors."""
    keys = jax.random.split(key, 4)
    p = numpyro.handlers.seed(parameters, keys[0])(kind, family)
    standard, own, first, second = jax.random.normal(keys[1], (4, ROWS))
    chance, other = jax.random.uniform(keys[2], (2, ROWS))
    tau, v, data = _by_row(p, "error_sd[w]", ROW_SD if kind == "per-row" else 0.5), 0.0, {}
    if kind == "misclassified":
        x = 1.0 * (chance < jax.nn.sigmoid(_exposure_mean(p)))
        data["w"] = (
            jnp.where(x == 1, other < p["sensitivity[w]"], other > p["specificity[w]"]) * 1.0
        )
    elif kind == "berkson":
        x, data["w"] = own + tau * standard, own
    else:
        x = _exposure_mean(p) + p["exposure_sd[w]"] * standard
        data = {n: _reading_mean(p, x, n) + tau * e for n, e in (("w", first), ("w2", second))}
    if kind == "replicates":
        data = {
            "w": jnp.where(INDEX % 8, data["w"], jnp.nan),
            "w2": jnp.where(INDEX % 4, data["w2"], jnp.nan),
        }
    if kind == "multiplicative":
        x, data = jax.tree.map(jnp.exp, (x, data))
    if kind == "several":
        v = _second_truth(p, standard, own)
        data["v"] = v + 0.4 * second
    eta = _predictor(p, x, v)
    if family == "weibull":
        waited = jax.random.exponential(keys[3], (ROWS,)) * jnp.exp(eta * p["shape"])
        time = (ENTRY ** p["shape"] + waited) ** (1 / p["shape"])
        data |= {"y": jnp.minimum(time, FOLLOW_UP), "event": time < FOLLOW_UP}
    else:
        data["y"] = _outcome(family, p, eta).sample(keys[3]) * 1.0
    fixed = {"z": Z, "s": ROW_SD, "years": YEARS, "entry": ENTRY, "half": HALF}
    return p, data | fixed | {"x": jnp.where(INDEX < VALIDATED, x, jnp.nan)}


def _outcome(family, p, eta):
    if family == "gaussian":
        return dist.Normal(eta, p["sigma"])
    if family == "negative_binomial":
        return dist.NegativeBinomial2(YEARS * jnp.exp(eta), p["theta"])
    return (
        dist.Bernoulli(logits=eta) if family == "binomial" else dist.Poisson(YEARS * jnp.exp(eta))
    )


def _outcome_log_density(family, p, eta, data):
    if family != "weibull":
        return _outcome(family, p, eta).log_prob(data["y"])
    rate, shape = jnp.exp(-eta * p["shape"]), p["shape"]
    hazard = rate * shape * data["y"] ** (shape - 1)
    return data["event"] * jnp.log(hazard) - rate * (data["y"] ** shape - 0.2**shape * (ENTRY > 0))


def model(kind, family, data):
    p, w = parameters(kind, family), data["w"]
    if kind == "misclassified":
        joint = [
            dist.Bernoulli(logits=_exposure_mean(p)).log_prob(x)
            + dist.Bernoulli(chance).log_prob(w)
            + _outcome_log_density(family, p, _predictor(p, x), data)
            + np.where(data["x"] == 1 - x, -1e9, 0)
            for x, chance in ((0, 1 - p["specificity[w]"]), (1, p["sensitivity[w]"]))
        ]
        numpyro.deterministic("truth", jax.nn.sigmoid(joint[1] - joint[0]))
        return numpyro.factor("rows", jnp.logaddexp(*joint).sum())

    tau = _by_row(p, "error_sd[w]", np.where(ROW_SD > 0, ROW_SD, 1) if kind == "per-row" else 0.5)
    mean, sd = (w, tau) if kind == "berkson" else (_exposure_mean(p), p["exposure_sd[w]"])
    known = (
        data["x"]
        if "reference" in TERMS[kind]
        else np.where((kind == "per-row") & (ROW_SD == 0), w, np.nan)
    )
    standard = numpyro.sample("standard", dist.Normal().expand([ROWS]))
    x = jnp.where(np.isnan(known), mean + sd * standard, np.nan_to_num(known))
    total, v = jnp.where(np.isnan(known), 0, dist.Normal(mean, sd).log_prob(x)), 0.0
    for name in [] if kind == "berkson" else ["w", "w2"] if "w2" in TERMS[kind] else ["w"]:
        reading = np.log(data[name]) if kind == "multiplicative" else data[name]
        law = dist.Normal(_reading_mean(p, x, name), tau)
        density = law.log_prob(np.nan_to_num(reading))
        if "lod" in TERMS[kind]:
            density = jnp.where(
                reading <= LIMIT, jax.scipy.special.log_ndtr((LIMIT - law.mean) / tau), density
            )
        total += jnp.where(np.isnan(reading) | ((kind == "per-row") & (ROW_SD == 0)), 0, density)
    if kind == "several":
        v = _second_truth(p, standard, numpyro.sample("own", dist.Normal().expand([ROWS])))
        total += dist.Normal(v, 0.4).log_prob(data["v"])
    x = numpyro.deterministic("truth", jnp.exp(x) if kind == "multiplicative" else x)
    return numpyro.factor(
        "rows", jnp.sum(total + _outcome_log_density(family, p, _predictor(p, x, v), data))
    )
