"""Refuse a key of `truth` that no fit reports, as soon as that is certain."""

import difflib

import pyarrow as pa

from mismeasure.errors import InputError
from mismeasure.studies.design import Design


class TruthCheck:
    """Only fits say which parameters there are, and they need not agree.

    A name with brackets, such as `shift[w, 2]` or `g[T.rare]`, may first turn up in any replicate.
    Other names are settled once each analysis has fitted one data set.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        self._wanted = list(dict.fromkeys(key for truth in design.truths for key in truth))
        self._reported: dict[str, None] = {}
        # An analysis that is not a function of the scenario is the same dict in all of them.
        self._unheard = {id(given) for each in design.analyses for given in each.values()}
        if not self._wanted:
            raise InputError("`truth` must give the true value of one or more parameters.")

    @property
    def unknown(self) -> list[str]:
        # The ratio plot takes a covariate's error SD from the truth, estimated or not.
        known = {*self._reported, *(f"error_sd[{name}]" for name in self._reported)}
        return [key for key in self._wanted if key not in known]

    def see(self, scenario: int, table: pa.Table) -> None:
        if self.unknown:
            estimates = table.select(["analysis", "parameter", "status"]).to_pandas()
            self._reported = self._reported | dict.fromkeys(estimates["parameter"].unique())
            fitted = estimates["analysis"][~estimates["status"].str.startswith("bad input")]
            analyses = self._design.analyses[scenario]
            self._unheard -= {id(analyses[name]) for name in fitted.unique()}

    def refuse_unknown(self, *, finished: bool) -> None:
        for key in [] if self._unheard else self.unknown:
            if finished or not self._may_turn_up(key):
                nearest = difflib.get_close_matches(key, self._reported, 1, cutoff=0)[0]
                raise InputError(
                    f"`truth` names {key!r}, which no analysis reports. The nearest is "
                    f"{nearest!r}, of: {', '.join(self._reported)}. Correct or remove that key; "
                    "any finished chunks still count."
                )

    def _may_turn_up(self, key: str) -> bool:
        stem, bracket, _ = key.partition("[")
        others = [name for name in self._reported if name.partition("[")[0] != stem]
        return bool(bracket) and not difflib.get_close_matches(key, others, 1, cutoff=0.9)
