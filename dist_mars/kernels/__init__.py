"""Four implementations of measure and apply. `reference` states the rule; the others are fast."""
