"""How readings stray from true values: a file for each kind of error."""

from mismeasure.regression.measurement import berkson, calibrated, classical, multiplicative
from mismeasure.regression.measurement.base import Measurement

_KINDS: list[type[Measurement]] = [
    classical.Classical,
    berkson.Berkson,
    multiplicative.Multiplicative,
    calibrated.Calibrated,
]
ERRORS = {kind.name: kind for kind in _KINDS}
