"""Tell categories from numbers, and one category from another spelling of it."""

import re
import unicodedata
from collections.abc import Hashable, Iterable

import pandas as pd

from mismeasure.tables import cells

MOST_LEVELS_WITH_UNITS = 12  # doses such as "10 mg" may be categories, but not ages such as "48 y"


def are_numbers(text: pd.Series, from_file: bool) -> bool:
    """Whether most cells are numbers. With a sign, a unit or a mark, they are still not words."""
    counts = cells.with_plain_digits(text[text != ""]).value_counts()
    kinds = counts.index.to_series()
    if not from_file and 0 < len(kinds) <= 20 and kinds.str.fullmatch(r"\d{1,3}").all():
        return False  # someone made these codes text on purpose
    numerals = kinds.str.fullmatch(r"[-+−<>≤≥=~$€£ ]*[.,]?\d[\d.,eE\s+−-]*%?\*?|\([\d.]+\)")
    numerals &= ~kinds.str.fullmatch(r"\d+\s*(-\s*\d+|\+)|[<>≤≥]=?\s*\d+")  # age bands
    if len(kinds) > MOST_LEVELS_WITH_UNITS:
        numerals |= kinds.str.fullmatch(r"\d+([.,]\d+)? ?[a-zµ%][a-zA-Z/.²]*|\d+(:\d\d)+")
    words = ~numerals
    return bool(counts[numerals].sum() >= counts[words].sum() or numerals.sum() > 2 * words.sum())


def normal_form(label: str) -> str:
    """Unicode's NFKC, except that 10² is not 102."""
    return re.sub("[^²³¹\u2070-\u209f]+", lambda run: unicodedata.normalize("NFKC", run[0]), label)


def _identity(label: Hashable) -> Hashable:
    try:
        return float(str(label))
    except ValueError:
        return normal_form(str(label))


def respell(column: pd.Series, fitted: Iterable[Hashable] = ()) -> pd.Series:
    """One spelling for labels that differ only in Unicode form, and the fit's for its own."""
    labels = distinct(column)
    words = [label for label in labels if isinstance(label, str)]
    spellings: dict[Hashable, Hashable] = {}
    if not "".join(words).isascii():
        chosen: dict[str, str] = {}
        for word in sorted(words, key=lambda word: (word != normal_form(word), word)):
            spellings[word] = chosen.setdefault(normal_form(word), word)
    known = {_identity(label): label for label in fitted}
    for label in set(labels).difference(fitted) if known else ():
        spellings[label] = known.get(_identity(label), label)
    if all(label == spelling for label, spelling in spellings.items()):
        return column
    respelt = column.astype(object).map(lambda label: spellings.get(label, label))
    if isinstance(column.dtype, pd.CategoricalDtype):
        order = dict.fromkeys(spellings.get(label, label) for label in labels)
        return respelt.astype(pd.CategoricalDtype(pd.Index(list(order)), column.cat.ordered))
    return respelt


def distinct(column: pd.Series) -> list[Hashable]:
    """A factor's categories, or else the labels from the commonest down."""
    is_factor = isinstance(column.dtype, pd.CategoricalDtype)
    return (column.cat.categories if is_factor else column.value_counts().index).tolist()


def gist(label: str) -> str:
    """A label without the slips of typing: case, spaces, hyphens and a stop at its end."""
    plain = normal_form(label).casefold().replace("’", "'")
    plain = re.sub(r"(?<=[^\W\d_])[-_](?=[^\W\d_])", " ", plain)
    return " ".join(plain.rstrip(".,;:!。 ").split()) or plain


def first_twins(labels: Iterable[Hashable], synonyms: bool) -> tuple[str, str] | None:
    """Two labels that differ only by a slip, or with `synonyms`, as yes and Y do."""
    gists: dict[str, Hashable] = {each: gist(each) for each in labels if isinstance(each, str)}
    spelled = set(gists.values())
    if synonyms and spelled <= cells.YES_NO.keys() and any(len(str(each)) > 1 for each in spelled):
        gists = {label: cells.YES_NO[str(each)] for label, each in gists.items()}
    seen: dict[Hashable, str] = {}
    for label, meaning in gists.items():
        if seen.setdefault(meaning, label) != label:
            return seen[meaning], label
    return None
