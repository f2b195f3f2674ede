"""Optimizer state as it is stored: its format, and writing, reading and converting it."""
