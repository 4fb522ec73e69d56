"""The duel: two stock pods and ours serve the same hosts, from one cluster, under the same load.

    python -m tests.lab.duel

plays.py has what operators do, stage.py carries it out, and truth.py is what that leaves on record.
arena.py supplies the controllers, slow.py makes them slow, and posts.py has what they said.
faults.py has what goes wrong with ours, and schedule.py says what happens in which round.

A played round is kept as record.py describes, so it can be judged again without a lab. judge.py
judges each scenario by its truth, totals.py each kind of play by the stock pods, and verdict.py
prints both.
"""
