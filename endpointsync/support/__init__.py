"""Logs, metrics, waiting, and HTTP on loopback."""
