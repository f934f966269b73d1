"""y, or log t, is η + σ·ε with ε standard logistic."""

from typing import Self

from mismeasure import laws
from mismeasure.errors import InputError
from mismeasure.formulas.responses import LeftSide
from mismeasure.regression.outcomes.location_scale import LocationScale


class Logistic(LocationScale):
    name = "logistic"
    alternatives = "family='loglogistic' or 'gaussian'"
    law = laws.LOGISTIC

    def configured(self, left: LeftSide, effects: str) -> Self:
        if left.kind == "plain":
            raise InputError(
                "family='logistic' is for censored values with logistic errors, as in survreg. "
                "For logistic regression, use family='binomial'."
            )
        return super().configured(left, effects)


class LogLogistic(LocationScale):
    name = "loglogistic"
    alternatives = "family='weibull' or 'lognormal'"
    law = laws.LOGISTIC
    is_positive = True
