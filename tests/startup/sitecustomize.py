"""Runs in each Python that a test starts, where the collector would take a third of the imports."""

import gc

gc.set_threshold(200_000)
