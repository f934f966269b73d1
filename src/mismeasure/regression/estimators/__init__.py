"""Estimators: each turns a batch of data sets into a batch of estimates."""
