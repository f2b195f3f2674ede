"""Four implementations of the step. `reference` defines it, and the others are faster."""
