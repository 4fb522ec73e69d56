"""The route /wait, which answers once nginx has taken a pod's address out, or put it in.

route.py handles a call, and query.py parses it. this_replica.py waits on this replica, with the
help of checker.py and membership.py. other_replicas.py asks the other replicas, which replicas.py
finds.
"""
