"""Log-densities, in the user's units, and the coordinates in which they are sampled."""
