"""Serial test results that rise and fall around a detection limit."""
