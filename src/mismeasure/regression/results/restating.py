"""Write a fit's model again, as it was widened, for columns that are simulated from it."""

import ast
import re
from collections.abc import Hashable, Mapping, Sequence

from formulaic.formula import SimpleFormula

from mismeasure.errors import InputError
from mismeasure.formulas.categories import without_c
from mismeasure.formulas.expressions import Expression
from mismeasure.formulas.syntax import quote, renamed
from mismeasure.formulas.terms import columns_of
from mismeasure.posterior.parameters import Slot, Support
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.priors import Target, key_for, stated_in_formula
from mismeasure.regression.formula.terms import Discrete, Term

Counts = Mapping[str, int]  # of one term's rows that are `validated` and `replicated`
# A term's arguments that are written again. Rows are validated at random, so two_phase is not.
_ARGUMENTS = (
    "sd",
    "lod",
    "by",
    "sensitivity",
    "specificity",
    "reliability",
    "error",
    "distribution",
    "shifts",
    "name",
)


def unserved(what: str) -> InputError:
    return InputError(f"as_study cannot simulate {what}. Write the simulator of a Study yourself.")


class Restated:
    """A column keeps its name. What was worked out from several is simulated as one.

    Attributes:
        resampled: The expressions, other than covariates, whose columns come with a pilot's row.
        outcome: The outcome's columns, by their role.
        readings: Each term's columns. An `me` has two at least, so that replicates can be added.
    """

    def __init__(self, encoded: Encoded) -> None:
        layout, self._priors = encoded.layout, encoded.whole.priors
        formula = self._formula = layout.formula
        self._declared, self._stated = layout.parameters, stated_in_formula(layout)
        self._family = encoded.structure.outcome
        parts = {} if formula.outcome_term else dict(formula.outcome.parts)
        self._given = {role: parts.pop(role) for role in ("entry", "trials") if role in parts}
        self.resampled = [*formula.offsets, *self._given.values()] + [
            value
            for term in formula.terms
            for key, value in _stated(term).items()
            if isinstance(value, Expression) and not (key == "by" and formula.on_outcome(term))
        ]
        self._taken = [*columns_of(self.resampled), *formula.covariates]
        roles = ["time", "event"] if formula.outcome.kind == "Surv" else list(parts)
        self.outcome = {
            r: self._name(parts.get(r), "outcome" if r == "value" else r) for r in roles
        }
        self.readings = [
            [self._name(without_c(term.reading), term.name)]
            if isinstance(term, Discrete)
            else [
                self._name(each, f"{term.name}_{k}")
                for k, each in enumerate([*term.readings, None][: max(2, len(term.readings))], 1)
            ]
            for term in formula.terms
        ]
        self._references = [self._name(t.reference, f"{t.name}_true") for t in formula.terms]
        self._ordered = {
            text: factor
            for encoder in filter(None, (layout.outcome, layout.exposure))
            for name, order in encoder.categories.items()
            if name not in formula.latent_names
            for text, factor in _with_levels(name, order).items()
        }

    def _name(self, expression: Expression | None, otherwise: str) -> str:
        if expression and expression.column:
            if (name := expression.column) in self._taken:
                raise unserved(f"{name!r}, which the formula uses in two roles")
        else:
            name = otherwise
            while name.lower() in map(str.lower, [*self._taken, *self._formula.columns]):
                name += "_"
        self._taken.append(name)
        return name

    def columns(self, j: int, counts: Counts) -> tuple[list[str], str | None]:
        """A term's readings and its reference: the pilot's, and any that the design adds."""
        term = self._formula.terms[j]
        count = max(len(getattr(term, "readings", [None])), 2 * bool(counts["replicated"]))
        is_validated = term.reference or counts["validated"]
        return self.readings[j][:count], self._references[j] if is_validated else None

    def _call(self, j: int, counts: Counts) -> str:
        term, (readings, reference) = self._formula.terms[j], self.columns(j, counts)
        stated = {"reference": quote(reference)} if reference else {}
        for key, value in _stated(term).items():
            stated[key] = value.source if isinstance(value, Expression) else repr(value)
        if self._formula.on_outcome(term):
            stated["by"] = quote(self.outcome["value"])
        is_discrete, listed = isinstance(term, Discrete), list(map(quote, readings))
        if (
            isinstance(term, Discrete)
            and term.is_factor
            and not isinstance(term.categories[0], str)
        ):
            listed = [f"C({listed[0]})"]
        listed += [f"{key}={text}" for key, text in stated.items()]
        return f"{'mi' if term.is_missing else 'mc' if is_discrete else 'me'}({', '.join(listed)})"

    def formula(self, counts: Sequence[Counts]) -> str:
        formula = self._formula
        calls = {term.name: self._call(j, counts[j]) for j, term in enumerate(formula.terms)}
        if formula.outcome_term:
            left = calls[formula.outcome_term.name]
        else:
            (_, first), *flags = self.outcome.items()
            left = quote(first)
        if (kind := formula.outcome.kind) != "plain":
            others = [f"{role}={quote(name)}" for role, name in flags]
            others += [f"{role}={each.source}" for role, each in self._given.items()]
            left = f"{kind}({', '.join([left, *others])})"
        right = [self._written(formula.predictors, {n: calls[n] for n in formula.latent_names})]
        right += [f"offset({each.source})" for each in formula.offsets]
        right += [f"strata({each.source})" for each in formula.strata]
        return f"{left} ~ {' + '.join(right)}"

    def _written(self, terms: SimpleFormula, calls: Mapping[str, str]) -> str:
        def factor(text: str) -> str:
            if text in self._ordered or (own := self._formula.factors.get(text)) is None:
                return self._ordered.get(text, text)
            code = ast.unparse(renamed(own.tree, lambda name: calls.get(name) or quote(name)))
            return code if own.column or isinstance(own.tree, ast.Call) else f"{{{code}}}"

        texts = [":".join(factor(each.expr) for each in term.factors) for term in terms]
        others = [text for text in texts if text != "1"]
        return " + ".join(others or texts) if "1" in texts else " + ".join(["0", *others])

    def parameter(self, slot: Slot, index: int) -> str:
        """Its name, under the formula that is written here."""
        name = self._declared[slot].names[index]
        for text, factor in self._ordered.items():
            name = factor.join(re.split(rf"(?:^|(?<=:)|(?<=, )){re.escape(text)}(?=\[)", name))
        return name

    def arguments(self) -> dict[str, object]:
        """Those of `fit` that the model rests on, other than the formula."""
        priors: dict[str, object] = {}
        for slot, limits in self._priors.limits.items():
            for k, kind in enumerate(limits.kinds):
                if prior := self._priors.on(slot, k):
                    key = key_for(self.parameter(slot, k), prior.quantity)
                    priors[key] = "flat" if prior.distribution is None else prior.distribution
                elif kind is Support.FIXED and Target(slot, k) not in self._stated:
                    priors[self.parameter(slot, k)] = float(limits.lower[k])
        found: dict[str, object] = {"family": self._family.name, "priors": priors}
        if self._formula.exposure is not None:
            found["exposure"] = f"~ {self._written(self._formula.exposure, {})}"
        return found | ({"effects": "hazard"} if getattr(self._family, "on_hazard", False) else {})


def _stated(term: Term) -> dict[str, object]:
    keys = ("distribution", "name") if term.is_missing else _ARGUMENTS
    return {key: value for key in keys if (value := getattr(term, key, None)) is not None}


def _with_levels(name: str, order: list[Hashable]) -> dict[str, str]:
    """By a factor's text, how to write it where simulated cells would not give it this order."""
    is_sorted, is_text = order == sorted(order), isinstance(order[0], str)  # type: ignore[type-var]
    texts = [name] * (not (is_sorted and is_text)) + [f"C({quote(name)})"] * (not is_sorted)
    return dict.fromkeys(texts, f"C({quote(name)}, levels={order})")
