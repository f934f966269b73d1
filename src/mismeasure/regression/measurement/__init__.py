"""How readings stray from true values: a file for each kind of error."""

from mismeasure.regression.measurement import berkson, calibrated, classical, multiplicative
from mismeasure.regression.measurement.base import Measurement

ERRORS: dict[str, type[Measurement]] = {
    kind.name: kind
    for kind in (
        classical.Classical,
        berkson.Berkson,
        multiplicative.Multiplicative,
        calibrated.Calibrated,
    )
}
