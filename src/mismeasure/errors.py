"""The exceptions and warnings that users meet."""

import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """The data, the formula or an argument cannot be used. The message gives the remedy."""


class DataWarning(UserWarning):
    """Part of the input was left out, or says less than it seems to."""


class ConvergenceWarning(UserWarning):
    """A fit failed its checks, so its figures are not to be trusted."""


def warn_of(notes: Iterable[str], depth: int = 3) -> None:
    for note in notes:
        warnings.warn(note, DataWarning, stacklevel=depth)
