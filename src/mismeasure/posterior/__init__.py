"""What every kind of model shares: parameters, priors, fits, tables and plots."""
