"""Every method of a fit, on each kind of model: it gives sound figures, or is refused by name."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import mismeasure as mm
from mismeasure.posterior import saving


def _data(n=400):
    rng = np.random.default_rng(1)

    def noisy(values, sd=1.0):
        return values + sd * rng.normal(size=np.shape(values))

    def chance(eta):
        return 1 * (rng.random(n) < expit(eta))

    person, visit, validated = np.arange(n) // 4, np.arange(n) % 4, rng.random(n) < 0.4
    z, (effect, own) = noisy(np.zeros(n)), noisy(np.zeros((2, n // 4)))
    x, x2 = noisy(0.5 * z), noisy(np.zeros(n))
    level, case, y = np.digitize(noisy(z), [-0.5, 0.7]), chance(x), noisy(0.5 * x + 0.3 * z)
    time, end = rng.exponential(np.exp(-0.5 * x - 0.5 * effect[person])), rng.exponential(3, n)
    words, misread = np.array(["low", "mid", "top"]), rng.integers(0, 3, n)
    columns = {
        "id": np.char.add("p", person.astype(str)), "t": visit, "next": visit + 1, "z": z, "x": x,
        "w": noisy(x, 0.7), "w2": noisy(x, 0.7), "v": noisy(x2, 0.5), "q": noisy(1 + x / 2, 0.5),
        "p1": noisy(own, 0.7)[person], "p2": noisy(own, 0.7)[person], "floored": x.clip(-0.3),
        "r1": np.where(validated, noisy(x, 0.6), np.nan),
        "r2": np.where(validated, noisy(x, 0.6), np.nan),
        "time": np.minimum(time, end), "event": 1 * (time < end), "k": rng.integers(1, 4, n),
        "weight": rng.uniform(0.5, 3, n), "y": y, "case": case, "ten": 10,
        "hits": rng.binomial(10, expit(x / 2)), "product": noisy(x / 2 + 0.4 * x * x2),
        "grown": noisy(x / 2 + effect[person] + (0.2 + own[person] / 2) * visit),
        "ill": chance(own[person] + effect[person]), "fell": chance(own[person] - 1),
        "grade": words[np.digitize(x + rng.logistic(size=n), [-1, 1])],
        "read": words[np.where(rng.random(n) < 0.8, level, misread)],
        "checked": pd.Series(words[level]).where(validated),
        "gappy": np.where(rng.random(n) < 0.7, x2, np.nan),
        "flag": pd.Series(np.where(chance(z), "on", "off")).where(rng.random(n) < 0.8),
        "said": noisy(1 + 0.7 * y, 0.5), "weighed": np.where(validated, y, np.nan),
        "seen": case ^ (rng.random(n) < 0.1), "proven": np.where(validated, case, np.nan),
    }  # fmt: skip
    frame = pd.DataFrame(columns)
    return frame.assign(grade=pd.Categorical(frame.grade, words, ordered=True))


DATA, COX, TIMES = _data(), {"family": "cox"}, "Surv(time, event) ~ me(w, w2) + z"
SURVEY = {"weights": "weight", "cluster": "id"}
TABLE = pd.DataFrame({"case": [1, 1, 0, 0], "e": [1, 0, 1, 0], "n": [215, 1449, 668, 4296]})
BELIEFS = {"sensitivity[e]": "Beta(78, 22)", "specificity[e]": "Beta(99, 3)"}
MODELS = {
    "spline": (f"{TIMES} + strata(k)", "bayes", COX),
    "calibrated steps": (f"{TIMES} + strata(k)", "calibration", COX | SURVEY),
    "simex steps": (TIMES, "simex", COX | {"counts": "k"}),
    "frailty": ("Surv(time, event) ~ x + (1 | id)", "ml", COX),
    "spells": ("Surv(next, fell, entry=t) ~ me(p1, p2) + z", "ml", COX | {"id": "id"}),
    "slopes": ("grown ~ me(w, w2) + t + (1 + t | id)", "bayes", {}),
    "simex groups": ("grown ~ me(w, w2) + t + (1 | id)", "simex", {}),
    "shared": ("ill ~ me(p1, p2) + t + (1 | id)", "ml", {}),
    "survey": ("case ~ me(w, w2) + z", "bayes", SURVEY),
    "table": ("case ~ mc(e)", "bayes", {"data": TABLE, "counts": "n", "priors": BELIEFS}),
    "trials": ("Binomial(hits, ten) ~ me(q, reference=(r1, r2)) + z", "ml", {}),
    "categories": ("y ~ mc(read, reference=checked) + mi(flag) + mi(gappy) + z", "ml", {}),
    "said": ("me(said, reference=weighed) ~ me(w, reliability=0.72) + z", "bayes", {}),
    "seen": ("mc(seen, reference=proven) ~ x + z", "ml", {}),
    "product": ("product ~ me(w, w2) * me(v, sd=0.5) + z", "ml", {}),
    "step": ("case ~ I(me(w, w2) >= 0.5) + z", "ml", {}),
    "floor": ("case ~ me(floored, sd=0, lod=-0.3) + z", "ml", {}),
    "ordinal": ("grade ~ me(w, w2) + z", "ml", {"family": "ordinal"}),
}


def fitted(name):
    formula, method, arguments = MODELS[name]
    sampling = {"draws": 250} if method == "bayes" else {}
    return mm.fit(formula, **{"data": DATA} | arguments, **sampling, method=method, as_written=True)


def calls(name, fit):
    """Each gives a frame of figures, a figure or text."""
    new = MODELS[name][2].get("data", DATA).iloc[[0, 1, 2]]
    term = "read" if name == "categories" else [*fit._encoded.layout.formula.latent_names, "x"][0]
    setting = {term: "top" if term == "read" else 1}
    horizon = 2 if MODELS[name][0].startswith("Surv") else None
    return {
        "predict": lambda: fit.predict(new),
        "new group": lambda: fit.predict(new, group="new"),
        "categories": lambda: fit.predict(new, by_category=True),
        "survival": lambda: fit.survival(times=[0.5, 2]),
        "hazard": lambda: fit.hazard(times=[0.5, 2]),
        "quantile": lambda: fit.quantile(probabilities=0.3),
        "mean": lambda: fit.mean(horizon=2),
        "contrast": lambda: fit.contrast(setting, {}, horizon).iloc[:3],
        "ratios": fit.ratios,
        "ratio_curve": fit.ratio_curve,
        "true_values": lambda: fit.true_values(term if term != "x" else None, draws=16),
        "true_times": lambda: fit.true_times(draws=16),
        "replicate": lambda: fit.replicate(draws=16),
        "random_effects": fit.random_effects,
        "deviance": lambda: pd.DataFrame([fit.deviance()]),
        "loo": lambda: pd.DataFrame(fit.loo().pareto_k.to_numpy()),
        "reliability": lambda: fit.reliability().iloc[:, :4],
        "check_outcome": fit.check_outcome,
        "check_exposure": fit.check_exposure,
        "priors": lambda: fit.priors().to_string(),
    }


NO_GROUPS, NO_ROWS = {"new group", "random_effects"}, {"true_values", "replicate", "check_outcome"}
NO_TIMES = {"survival", "hazard", "quantile", "mean", "true_times"}
GAUSSIAN, NO_EXPOSURE = {"ratios", "ratio_curve", "true_times"}, {"reliability", "check_exposure"}
NO_MODEL = NO_ROWS | {"true_times", "deviance", "check_exposure"}
PLAIN = NO_GROUPS | NO_TIMES
REFUSED = {
    "spline": NO_GROUPS,
    "calibrated steps": NO_GROUPS | NO_MODEL | {"hazard"},
    "simex steps": NO_GROUPS | NO_MODEL | NO_EXPOSURE | {"hazard"},
    "frailty": NO_EXPOSURE | {"true_values"},
    "spells": NO_GROUPS | {"replicate", "check_outcome"},
    "slopes": GAUSSIAN,
    "simex groups": GAUSSIAN | NO_MODEL | NO_EXPOSURE | {"random_effects"},
    "shared": NO_TIMES,
    "survey": PLAIN | {"loo", "check_outcome", "check_exposure"},
    "table": PLAIN | NO_EXPOSURE | {"ratio_curve"},
    "categories": NO_GROUPS | GAUSSIAN | {"reliability"},
    "said": NO_GROUPS | GAUSSIAN,
    "seen": PLAIN | NO_EXPOSURE,
    "product": NO_GROUPS | GAUSSIAN,
    "floor": PLAIN | {"reliability"},
}


def refused(name):
    return (
        REFUSED.get(name, PLAIN)
        | ({"loo"} if MODELS[name][1] != "bayes" else set())
        | ({"categories"} if name != "ordinal" else set())
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Estimated shape parameter", "ignore::mismeasure.DataWarning")
@pytest.mark.filterwarnings("ignore:Do not rely on this fit.*ESS too low")  # the runs are short
@pytest.mark.parametrize("name", MODELS)
def test_each_method_gives_figures_or_is_refused_by_name(name, tmp_path):
    fit = fitted(name)
    assert fit.converged or "ESS" in fit.status or "R-hat" in fit.status
    for method, call in calls(name, fit).items():
        if method in refused(name):
            with pytest.raises(mm.InputError):
                call()
        elif isinstance(found := call(), pd.DataFrame):
            assert found.size, method
            assert found.notna().all(axis=None) or method in ("predict", "quantile"), method
            assert found.iloc[:, 0].notna().any(), method
    saving.save(fit, tmp_path)
    drawn = {path.stem.removeprefix("plot-") for path in tmp_path.glob("plot-*.png")}
    assert drawn == set(fit.plot_kinds)
