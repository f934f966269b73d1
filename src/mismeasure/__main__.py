"""`python -m mismeasure` is the `mismeasure` command."""

from mismeasure.cli import run

if __name__ == "__main__":
    raise SystemExit(run())
