"""The duel: a stock pod and ours serve the same hosts, from one cluster, under the same load.

    python -m tests.lab.duel --scenarios 500

plays.py has what operators do, stage.py carries it out and keeps the truth, arena.py supplies the
controllers and the faults, and judge.py compares the responses.
"""
