"""The distribution of true values given the error-free covariates: a file for each kind."""
