"""Computes, from Kubernetes objects, the pod addresses that nginx should have for each backend.

Start with snapshot.py. Nothing in this package opens a socket or reads a clock: the caller passes
the time as an argument.
"""
