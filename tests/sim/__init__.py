"""A simulation: the real engine and our real Lua on a fake clock, beside a model of the controller.

`python -m tests.sim --help` runs it. One seed decides all, so a failure replays exactly.
"""
