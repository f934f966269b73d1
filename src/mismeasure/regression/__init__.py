"""Regression with mismeasured covariates and censored outcomes, made of parts."""
