"""The route /wait, which answers once nginx has taken a pod's address out, or put it in.

route.py handles a call, and query.py parses it. here.py waits on this replica, with the help of
checker.py and backend.py. others.py asks the other replicas, which replicas.py finds.
"""
