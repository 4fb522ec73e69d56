"""From entries to nginx."""
