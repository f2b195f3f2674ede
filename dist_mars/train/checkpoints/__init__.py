"""Saves a run, resumes it, and exports its model."""
