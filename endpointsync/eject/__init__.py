"""Pods that die before Kubernetes knows: from the workers' suspects to a changed entry."""
