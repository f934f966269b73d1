"""Files, formulas, priors and checks: the only layer that knows a column's name."""
