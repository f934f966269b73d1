"""The parts of a formula that every kind of model reads alike."""
