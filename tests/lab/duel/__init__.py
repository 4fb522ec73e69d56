"""The duel: two stock pods and ours serve the same hosts, from one cluster, under the same load.

    python -m tests.lab.duel --scenarios 500

plays.py has what operators do, stage.py carries it out, and truth.py is what that leaves on record.
arena.py supplies the controllers, posts.py has what they said, and faults.py what goes wrong with
ours. judge.py judges each scenario by its truth, and totals.py each kind of play by the stock pods.
"""
