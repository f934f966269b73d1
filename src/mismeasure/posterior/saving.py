"""A fit as text in each format, and as a folder of files."""

import contextlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from mismeasure.errors import InputError
from mismeasure.posterior.fit import Fit
from mismeasure.posterior.tables import to_csv

_SAVED = ("summary.csv", "fit.txt", "draws.nc", "plot-*.png")


def _as_json(fit: Fit) -> str:
    table = fit.summary().reset_index()
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    record = {"converged": fit.converged, "status": fit.status, "widened": fit.widened}
    record |= {"level": fit.level, "notes": fit.notes, "summary": rows}
    return json.dumps(record, indent=2)


FORMATS: dict[str, Callable[[Fit], str]] = {
    "table": repr,
    "csv": lambda fit: to_csv(fit.summary().reset_index()),
    "json": _as_json,
}


def _earlier_files(folder: Path) -> list[Path]:
    return [path for pattern in _SAVED for path in folder.glob(pattern)]


def refuse_to_overwrite(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    if not overwrite and (earlier := _earlier_files(folder)):
        raise InputError(f"{earlier[0]} exists. Choose another folder, or add --overwrite.")


def save(fit: Fit, folder: Path) -> None:
    """Everything is written before anything is replaced, so a failure loses no earlier result."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        draft = Path(name)
        (draft / "summary.csv").write_text(FORMATS["csv"](fit), encoding="utf-8")
        (draft / "fit.txt").write_text(f"{fit!r}\n", encoding="utf-8")
        if fit.summary()["estimate"].notna().all():
            for kind in fit.plot_kinds:
                with contextlib.suppress(InputError):  # as when usual values are in no category
                    fit.plot(kind).savefig(draft / f"plot-{kind}.png", dpi=120)
        if fit.draws:
            fit.to_arviz().to_netcdf(str(draft / "draws.nc"), engine="h5netcdf")
        for stale in _earlier_files(folder):
            stale.unlink()
        for path in draft.iterdir():
            path.replace(folder / path.name)
