"""Turns the user's files into each rank's batches."""
