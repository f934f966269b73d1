"""What every fit offers: its summary, its draws, its checks, and ways to show and save them."""

import html
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mismeasure.engine import diagnostics
from mismeasure.engine.base import Status
from mismeasure.engine.driver import Posterior
from mismeasure.errors import ConvergenceWarning, InputError
from mismeasure.posterior.tables import for_reading, percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Fit:
    """A fitted model.

    Attributes:
        status: "ok", or what went wrong.
        widened: What was relaxed because the data refute it; empty if nothing was.
        draws: Each parameter's posterior draws, as chain × draw. Empty unless the fit is Bayesian.
        sampler: The sampler that made them.
        divergences: How many transitions of HMC or NUTS diverged.
        level: Of every interval and band.
        notes: What was left out of the data, or rests on a prior.
    """

    widened = ""

    def __init__(
        self,
        summary: pd.DataFrame,
        status: str,
        posterior: Posterior | None = None,
        notes: Iterable[str] = (),
        level: float = 0.95,
    ) -> None:
        self.level = level
        self._summary, self.status, self.notes = (
            summary.rename_axis("parameter"),
            status,
            list(notes),
        )
        self.sampler = None if posterior is None else str(posterior.sampler)
        self.divergences = 0 if posterior is None else int(posterior.divergences)
        self.draws: dict[str, np.ndarray] = {}
        if posterior is not None and posterior.draws is not None:
            self.draws = dict(zip(summary.index, np.array(posterior.draws), strict=True))

    @property
    def converged(self) -> bool:
        return self.status == str(Status.OK)

    def summary(self) -> pd.DataFrame:
        """By parameter: estimate, sd and an interval; for Bayes, also the diagnostics."""
        return self._summary.copy()

    def derive(self, function: Callable[[dict[str, np.ndarray]], Any]) -> pd.DataFrame:
        """Summarise a function of the parameters, such as `lambda p: np.exp(p["w"])`.

        It receives each parameter's draws, and returns an array like them or a dict of arrays.
        """

        def evaluate(draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            values = function(draws)
            return values if isinstance(values, dict) else {"value": values}

        return self._summarise(evaluate).rename_axis("parameter")

    def _summarise(
        self, evaluate: Callable[[dict[str, np.ndarray]], dict[str, Any]]
    ) -> pd.DataFrame:
        values = evaluate(self._require_draws())
        with np.errstate(all="ignore"):
            summary = diagnostics.summarise(np.array(list(values.values()), float), self.level)
        return pd.DataFrame(summary, list(values), list(diagnostics.STATISTICS))

    def assumptions(self) -> pd.DataFrame:
        """Each assumption that was tested. Only regressions have such tests."""
        return pd.DataFrame(columns=["assumption", "p_value", "action"])

    def predict(self, new_data: Any) -> pd.DataFrame:
        raise InputError("This model has no predictions of its own. Compute them from `draws`.")

    def as_study(self, *truth: Any, **arguments: Any) -> Any:
        raise InputError(
            "Only a regression can be a pilot. Write this model's simulator in a Study."
        )

    def warn_unless_converged(self) -> None:
        if not self.converged:
            warnings.warn(
                f"Do not rely on this fit. {self._verdict()}", ConvergenceWarning, stacklevel=3
            )

    def _require_draws(self) -> dict[str, np.ndarray]:
        if not self.draws:
            raise InputError(
                "This needs posterior draws, and the fit has none. Use method='bayes'."
            )
        return self.draws

    def _verdict(self) -> str:
        figures = ""
        if self.draws:
            chains, length = next(iter(self.draws.values())).shape
            ess, rhat = self._summary["ess_bulk"], self._summary["rhat"]
            figures = (
                f" Sampler: {self.sampler}, {chains} × {length:,} draws; smallest ESS "
                f"{ess.min():,.0f}; largest R-hat {rhat.max():.3f}"
                + (f"; {self.divergences} divergences." if self.divergences else ".")
            )
        return (
            "Converged." if self.converged else f"FLAGGED, {self.status.rstrip('.')}."
        ) + figures

    def _heading(self) -> list[str]:
        """Lines that say what was fitted."""
        return []

    def _sections(self) -> Sequence[tuple[str, pd.DataFrame]]:
        """Titled tables of text."""
        hidden = ["mcse", "ess_tail"] + ["median"] * bool(self._summary["estimate"].notna().all())
        shown = self._summary.drop(columns=hidden, errors="ignore")
        return [("", for_reading(shown))]

    def _preamble(self) -> list[str]:
        level = f"Intervals are {percent(self.level)}."
        return [*self._heading(), *self.notes, f"{self._verdict()} {level}"]

    def __repr__(self) -> str:
        parts = ["\n".join(self._preamble())]
        for title, table in self._sections():
            if list(table.columns) == [""]:
                width = max(map(len, table.index))
                body = "\n".join(f"{name:{width}}  {text}" for name, text in table[""].items())
            else:
                body = table.to_string()
            parts.append(f"{title}\n{body}" if title else body)
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(html.escape, self._preamble()))
        with pd.option_context("display.max_colwidth", None):
            tables = [
                f"<p><b>{html.escape(t)}</b></p>{body.to_html()}" for t, body in self._sections()
            ]
        return f"<div><p>{lines}</p>{''.join(tables)}</div>"

    def _plots(self) -> dict[str, Callable[..., "Figure"]]:
        """The kinds of plot that this fit has, with the default first."""
        from mismeasure.posterior import plots

        kinds: dict[str, Callable[..., Figure]] = {}
        if self.draws:
            kinds["trace"] = lambda: plots.traces(self.draws)
        return kinds | {"forest": lambda: plots.by_parameter({"": self._summary}, self.level)}

    @property
    def plot_kinds(self) -> list[str]:
        return list(self._plots())

    def plot(self, kind: str | None = None, **options: Any) -> "Figure":
        """A Matplotlib figure: the first of `plot_kinds`, or the one named."""
        kinds = self._plots()
        if kind is not None and kind not in kinds:
            raise InputError(f"This fit has no {kind!r} plot. It has: {', '.join(kinds)}.")
        return kinds[kind or next(iter(kinds))](**options)

    def _arviz_groups(self) -> dict[str, dict[str, np.ndarray]]:
        draws, posterior = self._require_draws(), dict[str, np.ndarray]()
        for name, each in draws.items():
            own = name.replace("/", "÷")  # netCDF keeps "/" for its paths
            while own in ("chain", "draw", *posterior) or (own != name and own in draws):
                own += "_"
            posterior[own] = each
        return {"posterior": posterior}

    def to_arviz(self) -> Any:
        """The draws as ArviZ's InferenceData (0.23) or DataTree (1.x).

        Its axes are `chain` and `draw`, so parameters of those names become `chain_` and `draw_`.
        """
        groups: Any = self._arviz_groups()
        arviz = _arviz()
        return (
            arviz.from_dict(**groups)
            if arviz.__version__.startswith("0.")
            else arviz.from_dict(groups)
        )

    def loo(self) -> Any:
        """ArviZ's leave-one-out estimate of how well each outcome, or each test, is predicted."""
        data = self.to_arviz()
        if not hasattr(data, "log_likelihood"):
            raise InputError(
                "This fit keeps no log-likelihood by row. Regressions and censored trajectories "
                "do, unless draws × rows are over the limit: then ask for fewer `draws`."
            )
        return _arviz().loo(data, pointwise=True)


def _arviz() -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # 0.23 announces 1.0
        import arviz
    return arviz
