"""A study's measures as a table for a paper: scenarios down, and analyses across."""

import dataclasses
import html
import re
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import pandas as pd

TITLES = {
    "empirical_se": "Empirical SE",
    "model_se": "Model SE",
    "mse": "MSE",
    "mse_median": "MSE of the median",
    "bias_eliminated_coverage": "Bias-eliminated coverage",
    "relative_se_error": "Error of the model SE (%)",
    "precision_gain": "Gain in precision (%)",
}
_LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def title_of(measure: str) -> str:
    return TITLES.get(measure, measure.replace("_", " ").capitalize())


def decimals_for(errors: pd.Series) -> int | None:
    """So that the typical error has about two digits. None where only an exponent would serve."""
    typical = errors[errors > 0].median()
    return max(0, 1 - int(np.floor(np.log10(typical * 1.5)))) if 1e-7 < typical < 1e3 else None


def _cells(values: pd.Series, errors: pd.Series) -> list[str]:
    """As 0.052 (0.012), with the same decimals throughout unless an error is far the larger."""
    common = decimals_for(errors[errors > 1e-5 * values.abs().max()])

    def cell(value: float, error: float) -> str:
        if not np.isfinite(value + error):
            return "" if np.isnan(value) else f"{value:.3g}"
        if common is None:
            digits = np.log10(abs(value) / error) + 1.5 if value and error else 3
            return f"{value:.{int(np.clip(digits, 1, 10))}g} ({error:.2g})"
        size = int(np.floor(np.log10(error))) if error else -common
        # An error keeps one digit at least, and two at most.
        decimals = int(np.clip(common, min(-size, common + 3), 1 - size).clip(0))
        if error < 10.0 ** -(common + 3):
            decimals = common
        return f"{value:z.{decimals}f} ({error:.{decimals}f})"

    return list(map(cell, values, errors))


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """`cells` is a frame of text, with a row a scenario and a column a (measure, analysis)."""

    scenarios: pd.DataFrame
    cells: pd.DataFrame
    note: str

    @classmethod
    def of(
        cls,
        performance: pd.DataFrame,
        scenarios: pd.DataFrame,
        measures: Sequence[str],
        note: str,
    ) -> Self:
        """`performance` is one parameter's, with the row of `scenarios` as its index."""
        analyses, columns = list(performance["analysis"].unique()), {}
        for measure in measures:
            own = performance[performance["measure"] == measure]
            own = own.assign(text=_cells(own["value"], own["mcse"]))
            for name in analyses:
                if len(cells := own["text"][own["analysis"] == name]):
                    columns[title_of(measure), name] = cells
        if performance["n_failed"].any():
            for name in analyses:
                counts = performance["n_failed"][performance["analysis"] == name]
                columns["Flagged", name] = counts.groupby(level=0).max().astype(str)
            note += " Flagged fits are counted, and left out of the measures."
        cells = pd.DataFrame(columns).reindex(scenarios.index).fillna("")
        return cls(scenarios.map(_setting), cells, note)

    def _rows(self, text: Callable[[str], str], number: Callable[[str], str]) -> list[list[str]]:
        pairs = zip(self.scenarios.to_numpy(), self.cells.to_numpy(), strict=True)
        return [[*map(text, settings), *map(number, cells)] for settings, cells in pairs]

    def to_markdown(self) -> str:
        """A pipe table, as GitHub and Pandoc read it."""
        titles = self.cells.columns.unique(0)
        header = [*self.scenarios, *(f"{t}: {a}" if titles[1:].size else a for t, a in self.cells)]
        rows = [list(map(_markdown, header)), *self._rows(_markdown, str)]
        widths = [max(4, *map(len, column)) for column in zip(*rows, strict=True)]
        sides = "<" * self.scenarios.shape[1] + ">" * self.cells.shape[1]
        rule = [f"{':':-{side}{width}}" for side, width in zip(sides, widths, strict=True)]
        lines = [
            " | ".join(f"{cell:{s}{w}}" for cell, s, w in zip(row, sides, widths, strict=True))
            for row in (rows[0], rule, *rows[1:])
        ]
        return "".join(f"| {line} |\n" for line in lines) + f"\n{_markdown(self.note)}\n"

    def to_latex(self) -> str:
        """A `table` with a caption. It needs the package booktabs."""
        first, groups, rules = self.scenarios.shape[1], [], []
        for title in self.cells.columns.unique(0):
            count = self.cells[title].shape[1]
            groups.append(rf"\multicolumn{{{count}}}{{c}}{{{_latex(title)}}}")
            rules.append(rf"\cmidrule(lr){{{first + 1}-{first + count}}}")
            first += count
        header = [*self.scenarios, *self.cells.columns.get_level_values(1)]

        def line(cells: Sequence[str]) -> str:
            # After \\ or a rule, LaTeX would take [, ( or * for the start of an argument.
            return re.sub(r"^(?=[\[(*])", "{}", " & ".join(cells)) + r" \\"

        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(self.note)}}}",
            rf"\begin{{tabular}}{{{'l' * self.scenarios.shape[1]}{'r' * self.cells.shape[1]}}}",
            r"\toprule",
            line([""] * self.scenarios.shape[1] + groups),
            " ".join(rules),
            line(list(map(_latex, header))),
            r"\midrule",
            *map(line, self._rows(_latex, lambda cell: re.sub("^-", "$-$", cell))),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def _frame(self) -> pd.DataFrame:
        if self.scenarios.columns.empty:
            return self.cells.set_axis([""])
        return self.cells.set_axis(pd.MultiIndex.from_frame(self.scenarios))

    def __repr__(self) -> str:
        return f"{self._frame().to_string()}\n\n{self.note}"

    def _repr_html_(self) -> str:
        return f"<div>{self._frame().to_html()}<p>{html.escape(self.note)}</p></div>"


def _setting(value: object) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$^@])", r"\\\1", " ".join(str(text).split()))


def _latex(text: str) -> str:
    return " ".join(str(text).split()).translate(str.maketrans(_LATEX))
