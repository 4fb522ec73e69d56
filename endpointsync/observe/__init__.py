"""Records what has happened to the backends, for the `history` and `report` commands.

Start with timeline.py. Nothing that nginx serves depends on this package.
"""
