"""Censored times described without a model."""
