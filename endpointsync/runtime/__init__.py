"""Runs the sidecar: connects its parts, and restarts those that fail."""
