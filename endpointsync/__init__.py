"""Keeps the pod addresses in ingress-nginx current."""
