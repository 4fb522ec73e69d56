"""Takes pods that accept no connection out of nginx's backends, before Kubernetes notices them.

This is called ejection, and is off unless ENDPOINTSYNC_EJECT is true.
"""
