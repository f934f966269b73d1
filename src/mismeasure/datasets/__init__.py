"""Four small published tables of censored times, as tabulated by Vidakovic (2011), chapter 18.

In each, `event` (for clematis, `visited`) is 1 where the event was seen and 0 where the time is
censored. The source is in the frame's `.attrs["credit"]`.
"""

from importlib import resources

import pandas as pd

__all__ = ["clematis", "immunoperoxidase", "leukemia", "photocarcinogenicity"]
_BOOK = "B. Vidakovic (2011), Statistics for Bioengineering Sciences, chapter 18"


def _load(name: str, source: str) -> pd.DataFrame:
    with (resources.files(__name__) / f"{name}.csv").open() as file:
        frame = pd.read_csv(file)
    frame.attrs["credit"] = f"{source}; as tabulated in {_BOOK}" if source else _BOOK
    return frame


def leukemia() -> pd.DataFrame:
    """Weeks in remission for 21 pairs, on mercaptopurine or not. Freireich et al. (1963)."""
    return _load("leukemia", "Freireich et al. (1963)")


def immunoperoxidase() -> pd.DataFrame:
    """Survival times by immunoperoxidase staining. Vidakovic (2011)."""
    return _load("immunoperoxidase", "")


def photocarcinogenicity() -> pd.DataFrame:
    """Four groups, of which 3 had the test drug. Grieve (1987); Dellaportas and Smith (1993)."""
    return _load("photocarcinogenicity", "Grieve (1987); Dellaportas and Smith (1993)")


def clematis() -> pd.DataFrame:
    """Minutes until an insect visits a male or a female flower. Muenchow (1986)."""
    return _load("clematis", "Muenchow (1986)")
