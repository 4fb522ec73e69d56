"""A simulation: the real engine on the fake clock, between models of the cluster and of nginx.

`python -m tests.sim --help` runs it. One seed decides all, so a failure replays exactly.
"""
