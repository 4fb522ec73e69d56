"""Keeps the pod addresses in ingress-nginx current."""

import sys

from endpointsync.moved import MovedModules

sys.meta_path.append(MovedModules())
