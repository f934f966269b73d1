"""Outcome families, a file each."""
