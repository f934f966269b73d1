"""Trajectories that rise and fall around a detection limit: density, sampler and simulator."""
