"""A real node: a kubelet and containerd in a qemu guest. docs/node-lab.md describes it.

Every address here exists only in the network namespace that `enter` makes.
"""

import subprocess
from pathlib import Path

from release.version import RELEASE
from tests.lab import ROOT

HERE = Path(__file__).parent
CACHE = ROOT / ".lab" / "node"

CONTROL_ADDRESS = "198.18.0.1"  # the control plane and the tests
GUEST_ADDRESS = "198.18.0.2"
POD_RANGE = "198.18.1.0/24"
SERVICE_RANGE = "198.19.0.0/16"
API_SERVICE_ADDRESS = "198.19.0.1"

REGISTRY = f"{CONTROL_ADDRESS}:5000"  # nothing listens there, so a pull goes nowhere
NGINX_IMAGE = f"{REGISTRY}/nginx:lab"  # for sandboxes, applications and the ingress controller
COMMIT = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
IMAGE = f"{REGISTRY}/endpointsync:{RELEASE}"
