"""Lists and watches Kubernetes objects, and keeps the sidecar's cache of them current."""
