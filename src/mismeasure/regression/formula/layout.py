"""Build a formula's parts, and place its terms among the error-free columns."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence, Set

import numpy as np
import pandas as pd
from formulaic.formula import SimpleFormula
from formulaic.parser.types import Factor, Term

from mismeasure.errors import InputError
from mismeasure.formulas.categories import label_of
from mismeasure.formulas.encoding import Encoder, declared_categorical
from mismeasure.formulas.expressions import called
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Parameters, Slot
from mismeasure.regression.exposures import DISTRIBUTIONS
from mismeasure.regression.exposures.base import Exposure
from mismeasure.regression.exposures.categorical import Categorical
from mismeasure.regression.formula import curves
from mismeasure.regression.formula.levels import Levels, Strata
from mismeasure.regression.formula.parser import Formula
from mismeasure.regression.least_squares import dependent
from mismeasure.regression.measurement.base import Measurement
from mismeasure.regression.outcomes.base import Outcome
from mismeasure.regression.parts import Design, Labels
from mismeasure.regression.random_effects import RandomEffects
from mismeasure.regression.structure import Coefficient, DiscreteTerm, Structure
from mismeasure.tables.numeric import NumericTable

_EXTENDED = ", extrapolation='extend'"
_INTERCEPT = Term([Factor("1", eval_method="literal")])
MOST_STRATA_IN_EXPOSURE = 60


class Layout:
    """Which error-free column each coefficient multiplies, in the outcome and exposure models.

    The columns are the outcome's, then the exposure model's own, then people's summaries of some.
    """

    def __init__(
        self,
        formula: Formula,
        outcome: Outcome,
        frame: pd.DataFrame,
        best: Mapping[str, Numbers],
        by: Mapping[int, Levels],
        strata: Strata | None = None,
        summarise: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """`best` holds each row's best guess at each true value, from which splines get knots.

        If people's rows share true values, `summarise` gives each row its person's columns.
        """
        self.formula, self.best, self.by, self.strata = formula, best, by, strata
        self.categorical = declared_categorical(formula.factors.values()).union(
            (str(name) for name, column in frame.items() if column.dtype != float),
            (term.name for term in formula.discrete if term.is_factor),
        )
        terms = [self._extend_splines(term) for term in formula.predictors]
        self.skipped = int(not outcome.has_intercept)  # which still decides how factors are coded
        if self.skipped:
            terms = [_INTERCEPT, *(term for term in terms if term != _INTERCEPT)]
        self.outcome, naive = Encoder.learn(SimpleFormula(terms), frame.assign(**best))
        self.exposure: Encoder | None = None
        self.stored: list[int] = []  # the outcome's columns that hold more than a true value
        self.summarised: list[int] = []
        coefficients, self.holding = self._place_coefficients()
        if not coefficients:
            raise InputError(f"The {outcome.name} family has no intercept, and needs a covariate.")
        plain = [k for k, each in enumerate(coefficients) if each.term is None]
        fixed = set(plain).difference(*self.holding)
        levels = () if self.skipped else self.outcome.levels(naive, fixed)

        self.adds_intercept, self._learnt, self._interacts = False, (frame, naive), True
        design, columns = Design(), [coefficients[k].column or 0 for k in plain]
        changing = [{coefficients[k].column for k in each} for each in self.holding]
        if formula.terms:
            design = self._place_exposure(frame, columns, tuple(map(plain.index, levels)))
        if summarise:
            design, columns = self._summarise(frame, design, changing, summarise), []
        self.effects = formula.effects and Encoder.learn(formula.effects.terms, frame)[0]
        self.structure = Structure(
            outcome,
            tuple(coefficients),
            levels,
            *self._continuous_parts(design),
            discrete=self._discrete_parts(design, changing),
            covariates=tuple(
                column
                for column in dict.fromkeys([*columns, *design.columns])
                if not any(column in each for each in changing)
            ),
            effects=self._random_effects(outcome),
            is_shared=bool(summarise),
        )
        self._interacts = any(None not in each[:2] for each in coefficients)
        self.curves = self._tabulate(frame) if self.structure.has_curves else None
        self._refuse_unshared()

    def _error_levels(self, term: int) -> dict[str, Numbers]:
        levels = len(self.by[term].labels) if term in self.by else 1
        return {"levels": levels, "on_outcome": self.formula.on_outcome(self.formula.terms[term])}

    def _continuous_parts(self, design: Design) -> tuple[tuple[Measurement, ...], Exposure]:
        terms = self.formula.measured
        places = {term.name: j for j, term in enumerate(terms) if term.is_covariate}
        references = {term.measures: j for j, term in enumerate(terms)}
        parts = tuple(
            dataclasses.replace(
                term.part(j),
                measures=places[term.measures] if term.measures else None,
                reference=references[term.name] if term.noisy_reference else None,
                **self._error_levels(j),
            )
            for j, term in enumerate(terms)
        )
        stated = [term.distribution for term in terms if term.is_covariate]
        widest = max(filter(None, stated), key=list(DISTRIBUTIONS).index, default="normal")
        modelled = tuple(j for j in places.values() if parts[j].is_modelled)
        return parts, DISTRIBUTIONS[widest].of(stated, modelled, design)

    def _discrete_parts(
        self, design: Design, changing: Sequence[Set[int | None]]
    ) -> tuple[DiscreteTerm, ...]:
        """Each is modelled given those before it. `changing` are the columns that hold each."""
        found = []
        for place, term in enumerate(self.formula.discrete):
            j = len(self.formula.measured) + place
            own = design.keeping(
                [c for c in design.columns if all(c not in x for x in changing[place:])]
            )
            error = dataclasses.replace(term.part(j, place), **self._error_levels(j))
            found.append(
                DiscreteTerm(error, Categorical(j, own, error.size) if term.is_covariate else None)
            )
        return tuple(found)

    def _random_effects(self, outcome: Outcome) -> RandomEffects | None:
        if not self.effects:
            return None
        if not 1 <= len(names := self.effects.names) <= 2:
            raise InputError(
                f"A random term has an intercept, a slope or both, not {len(names)} effects."
            )
        return RandomEffects(len(names), names[0] == "Intercept", outcome.is_linear)

    def _refuse_unshared(self) -> None:
        """Two true values that a person's rows share must move those rows in one proportion."""
        structure = self.structure
        spread = {part.term for part in structure.latent} - {structure.pinned}
        interacts = any(c.column is not None and c.terms & spread for c in structure.coefficients)
        if structure.is_shared and len(spread) > 1 and interacts:
            raise InputError(
                "With one true value for each person, two me() terms cannot also interact with a "
                "covariate."
            )

    def calibrate_on(self, term: int, covariates: tuple[int, ...]) -> None:
        """Which columns these are takes the validation rows, which take the layout to encode."""
        parts = list(self.structure.measurements)
        parts[term] = dataclasses.replace(parts[term], covariates=covariates)
        self.structure = dataclasses.replace(self.structure, measurements=tuple(parts))

    @functools.cached_property
    def labels(self) -> Labels:
        formula, names = self.formula, [x.replace(_EXTENDED, "") for x in self.outcome.names]
        extra = self.exposure.names if self.exposure else ["Intercept"] * self.adds_intercept
        columns = [names[k] for k in self.stored] + extra + self._stratum_names
        levels = {(j, k): name for j, own in self.by.items() for k, name in enumerate(own.names)}
        categories = {
            (j, k): label_of(label)
            for j, term in enumerate(formula.discrete, len(formula.measured))
            for k, label in enumerate(term.categories)
        }
        return Labels(
            formula.outcome.text,
            names[self.skipped :],
            [term.name for term in formula.terms],
            columns + [columns[c] for c in self.summarised],
            collections.defaultdict(str, levels),
            categories,
            self.strata.names if self.strata else (),
            formula.effects.grouping if formula.effects else "",
            self.effects.names if self.effects else (),
        )

    @functools.cached_property
    def parameters(self) -> dict[Slot, Parameters]:
        return self.structure.parameters(self.labels)

    @property
    def _stratum_names(self) -> list[str]:
        """Of the strata that have a column in the default exposure model."""
        names = self.strata.names if self.strata and self.adds_intercept else []
        return names[1:] if len(names) <= MOST_STRATA_IN_EXPOSURE else []

    def _extend_splines(self, term: Term) -> Term:
        """True values may lie beyond the readings, where formulaic's B-splines refuse to go."""
        factor = term.factors[0]
        expression = self.formula.factors.get(factor.expr)
        latent = expression and set(expression.columns) & set(self.formula.latent_names)
        if latent and called(expression.tree) == "bs" and "extrapolation" not in factor.expr:  # type: ignore[union-attr]
            return Term([type(factor)(f"{factor.expr[:-1]}{_EXTENDED})", eval_method="python")])
        return term

    def _place_coefficients(self) -> tuple[list[Coefficient], list[set[int]]]:
        """Also returns, for each discrete term, those whose columns hold it."""
        formula, coefficients, count = self.formula, list[Coefficient](), itertools.count()
        measured = [term.name for term in formula.measured if term.is_covariate]
        holding: list[set[int]] = [set() for _ in formula.discrete]
        for term, indices in list(self.outcome.spec.term_indices.items())[self.skipped :]:
            factors = [formula.factors.get(f.expr.replace(_EXTENDED, "")) for f in term.factors]
            names = {name: factor for factor in filter(None, factors) for name in factor.columns}
            involved = [j for j, name in enumerate(measured) if name in names]
            j, other, *_ = [*involved, None, None]
            for own, discrete in zip(holding, formula.discrete, strict=True):
                if discrete.is_covariate and discrete.name in names:
                    own.update(k - self.skipped for k in indices)
            for k in indices:
                if j is not None and names[measured[j]].column is None:
                    coefficients.append(Coefficient(term=j, curve=next(count)))
                elif j is not None and len(factors) == len(involved):
                    coefficients.append(Coefficient(term=j, other=other))
                else:
                    coefficients.append(Coefficient(len(self.stored), j, other=other))
                    self.stored.append(k)
        return coefficients, holding

    def _place_exposure(
        self, frame: pd.DataFrame, plain: list[int], levels: tuple[int, ...]
    ) -> Design:
        """By default the exposure model has every error-free term and stratum, and an intercept."""
        first = len(self.stored)
        if self.formula.exposure is not None:
            self.exposure, columns = Encoder.learn(self.formula.exposure, frame)
            if not self.exposure.names:
                raise InputError("`exposure` has no term. For a constant mean, write '~ 1'.")
            own = range(len(columns))
            return Design(tuple(first + i for i in own), self.exposure.levels(columns, own))
        if levels:
            return Design(tuple(plain), levels)
        self.adds_intercept = True
        return Design(
            (first, *plain, *range(first + 1, first + 1 + len(self._stratum_names))), (0,)
        )

    def _summarise(
        self,
        frame: pd.DataFrame,
        design: Design,
        changing: Sequence[set[int | None]],
        summarise: Callable[[np.ndarray], np.ndarray],
    ) -> Design:
        """The exposure model takes a person's summary of each column that varies among their rows.

        A summary that tells people apart no better than the columns before it is left out.
        """
        columns = self.columns(frame)
        changes = self.changes(frame, columns)
        own = design.of(columns if changes is None else columns + changes.sum(axis=0))
        people, everyone = summarise(own), np.ones((1, len(frame)), bool)
        varies = np.sum(~np.isclose(people, own, rtol=1e-9, atol=0), axis=1) > 0
        # Far from zero, a summary that is only rounding is seen to be constant.
        people = people + varies[:, None] * np.abs(own).max(axis=1, keepdims=True)
        kept, placed = list(np.flatnonzero(~varies)), list(design.columns)
        for i in np.flatnonzero(varies):
            if dependent(people[None, [*kept, i]], everyone)[0, -1]:
                continue
            kept.append(i)
            placed[i] = len(columns) + len(self.summarised)
            self.summarised.append(design.columns[i])
            for each in changing:
                each.update([placed[i]] * (design.columns[i] in each))
        return design._replace(columns=tuple(placed)).keeping([placed[i] for i in sorted(kept)])

    def columns(
        self, frame: pd.DataFrame | NumericTable, state: Sequence[Numbers] = ()
    ) -> np.ndarray:
        """The error-free columns, (column, row), with each discrete term at this category."""
        formula = self.formula
        if frame is self._learnt[0] and not self._interacts and not formula.discrete:
            outcome = self._learnt[1]
        else:
            fixed: dict[str, Numbers] = dict.fromkeys(formula.latent_names, 1.0)
            for term, category in itertools.zip_longest(formula.discrete, state, fillvalue=0):
                if term.is_covariate:  # type: ignore[union-attr]
                    fixed[term.name] = term.value(category)  # type: ignore[union-attr]
            outcome = self.outcome(frame.assign(**fixed))
        xp = outcome.__array_namespace__()
        extra = (
            self.exposure(frame)
            if self.exposure
            else xp.ones((int(self.adds_intercept), len(frame)))
        )
        if self.strata and (later := len(self._stratum_names)):
            extra = np.vstack([extra, self.strata.of(frame) == np.arange(1, later + 1)[:, None]])
        columns = xp.vstack([outcome[np.array(self.stored, int)], extra])
        return xp.vstack([columns, columns[self.summarised]]) if self.summarised else columns

    def changes(self, frame: pd.DataFrame | NumericTable, columns: Numbers) -> Numbers:
        """What `columns` gain in each later state of the discrete covariates, if there are any."""
        sizes = [len(term.categories) for term in self.formula.discrete if term.is_covariate]
        later = list(itertools.product(*map(range, sizes)))[1:]
        found = [self.columns(frame, state) - columns for state in later]
        return columns.__array_namespace__().stack(found) if found else None

    def _tabulate(self, frame: pd.DataFrame) -> curves.Curves:
        structure, j = self.structure, self.structure.curved
        assert j is not None
        term, part = self.formula.measured[j], structure.measurements[j]
        own = [k for k, each in enumerate(structure.coefficients) if each.curve is not None]
        first = frame.assign(**self.best).iloc[:1]

        def functions(latent: np.ndarray) -> np.ndarray:
            rows, true = first.iloc[np.zeros(len(latent), int)], part.true_value(latent)
            if part.is_curved:  # exp(log(30)) must be 30, which may be a step's edge
                true = np.char.mod("%.14g", true).astype(float)
            table = self.outcome(rows.assign(**{term.name: true}))
            return table[self.skipped :][own]

        names = [self.labels.coefficients[k] for k in own]
        found = curves.tabulate(functions, part.latent(self.best[term.name]), names)
        if found.edges is not None:
            is_alone = all(c.curve is not None for c in structure.coefficients if j in c.terms)
            self.structure = dataclasses.replace(
                structure, steps=len(found.edges), is_stepwise=is_alone and curves.is_level(found)
            )
        return found
