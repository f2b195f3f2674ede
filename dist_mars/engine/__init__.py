"""One optimizer step: its settings, its plan, and its phases."""
