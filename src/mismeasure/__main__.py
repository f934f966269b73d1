"""`python -m mismeasure` is the `mismeasure` command."""

from mismeasure.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
