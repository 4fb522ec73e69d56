"""The process: what runs, and what restarts it."""
