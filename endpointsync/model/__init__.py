"""From objects to entries. Nothing here has a socket or a clock: times are arguments."""
