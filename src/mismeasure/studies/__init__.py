"""Simulation studies: scenarios, running in chunks, storage and performance measures."""

import pkgutil
import runpy
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mismeasure.errors import InputError

if TYPE_CHECKING:
    from mismeasure.studies.study import Study

BUILT_IN = {
    "validation": "built_in:VALIDATION",
    "prior-sensitivity": "built_in:PRIOR_SENSITIVITY",
    "logistic": "built_in:LOGISTIC",
    "survival": "built_in:SURVIVAL",
    "kinetics": "kinetics:STUDY",
}


def load_study(name: str) -> "Study":
    """A built-in study by its name, or the user's own as FILE.py:OBJECT, which runs that file."""
    from mismeasure.studies.study import Study

    if name in BUILT_IN:
        return pkgutil.resolve_name(f"{__name__}.{BUILT_IN[name]}")
    file, _, variable = name.rpartition(":")
    if not Path(file).is_file():
        raise InputError(
            f"{name!r} is neither FILE.py:OBJECT, for a file that exists, nor one of the built-in "
            f"studies: {', '.join(BUILT_IN)}."
        )
    sys.path.append(str(Path(file).parent))  # so that it can import its neighbours, as a script can
    found = runpy.run_path(file).get(variable)
    if not isinstance(found, Study):
        raise InputError(f"{file} defines no Study named {variable!r}.")
    return found
