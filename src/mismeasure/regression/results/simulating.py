"""Make a study of a fit, to plan the one that follows a pilot."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

import mismeasure  # for Study, which lies above this layer, and is loaded only when it is used
from mismeasure.engine.batching import to_host
from mismeasure.errors import InputError
from mismeasure.posterior.parameters import Values
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.results.draws import Draws
from mismeasure.regression.results.restating import unserved
from mismeasure.regression.results.simulator import Simulator


class PilotStudy:
    """Part of a regression's fit."""

    _encoded: Encoded
    _draws: Draws
    _estimator: Estimator
    status: str

    def as_study(
        self, truth: Mapping[str, float] | None = None, **arguments: object
    ) -> "mismeasure.Study":
        """A study that takes this fit's estimates for the truth, and fits the same model.

        Its settings are counts of rows: `n`, of which `validated` have the true value and
        `replicated` have every replicate. They start as the pilot's.

        Args:
            truth: Coefficients in place of the estimates, such as the least effect that matters.
                The intercept then moves so that the mean of the linear predictor stays.
            arguments: Any of `fit`'s, such as `method="ml"`, in place of the pilot's.
        """
        encoded, estimator = self._encoded, self._estimator
        if self.status != "ok":
            raise InputError(f"A flagged fit is no basis for a study. Its status: {self.status}.")
        _refuse_unserved(encoded)
        if not estimator.uses_likelihood and encoded.layout.formula.terms:
            raise InputError(
                f"method={estimator.name!r} has no full model to simulate from. Fit the pilot by "
                f"bayes or ml, then call as_study(method={estimator.name!r})."
            )
        with jax.enable_x64(True):
            simulator = Simulator(encoded, _point(encoded, self._draws))
        simulator.assume(truth or {})
        # Sampling a model that needs quadrature is five to a hundred times slower than ML, whose
        # intervals are much the same at the sizes that such a model takes.
        is_slow = encoded.structure.needs_quadrature and not encoded.whole.priors.densities
        method = "ml" if is_slow and estimator.uses_likelihood else estimator.name
        # The data follow the model, and an average over fits needs each only roughly.
        usual = {"method": method, "level": estimator.run.level, "ess": 400, "as_written": True}
        given = simulator.restated.arguments() | usual | arguments
        return mismeasure.Study(
            simulate=simulator,
            scenarios={name: [count] for name, count in simulator.pilot.items()},
            analyses={str(given["method"]): functools.partial(simulator.analysis, given)},
            truth=simulator.truth(),
        )


def _point(encoded: Encoded, draws: Draws) -> Values:
    """The estimates. A mixture's components swap labels, so theirs come from a central draw."""
    structure, vectors = encoded.structure, draws.flat()
    centre = vectors.mean(axis=0) if draws.estimate is None else draws.estimate
    shown = structure.shown(draws.priors)
    distances = ((vectors - centre) / (vectors.std(axis=0) + 1e-300))[:, shown] ** 2
    mean, central = (
        to_host(draws.priors.unpack(structure.slots, jnp.asarray(each)))
        for each in (centre, vectors[distances.sum(axis=1).argmin()])
    )
    return {
        slot: (central if own.is_hidden and slot.term != COEFFICIENTS.term else mean)[slot]
        for slot, own in structure.slots.items()
    }


def _refuse_unserved(encoded: Encoded) -> None:
    formula, structure = encoded.layout.formula, encoded.structure
    roles = [f"{role}=" for role, column in formula.roles._asdict().items() if column]
    words = [[x for x in term.categories if isinstance(x, str)] for term in formula.discrete]
    differential = [each for each in structure.errors if each.on_outcome]
    refusals = {
        "random effects": formula.effects,
        f"rows that were fitted with {' and '.join(roles)}": roles,
        "Interval(), whose visits have no model": formula.outcome.kind == "Interval",
        "a reference that has error": any(term.noisy_reference for term in formula.measured),
        "a partial likelihood, which has no baseline hazard (method='bayes' has one)": (
            structure.outcome.is_partial
        ),
        "mc() or mi() categories that are out of alphabetical order": any(
            each != sorted(each) for each in words
        ),
        "an error that depends on an outcome which is not binary, or is mismeasured": (
            differential and (not structure.outcome.is_binary or formula.outcome_term)
        ),
        "Berkson error in an outcome, or that depends on it": any(
            (each.on_outcome or each.of_outcome) and not each.is_modelled
            for each in structure.measurements
        ),
    }
    for what in filter(refusals.get, refusals):
        raise unserved(what)
