"""What a fit of trajectories says, in tables, words and plots."""
