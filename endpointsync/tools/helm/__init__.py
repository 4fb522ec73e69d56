"""`endpointsync helm-values`: adds us to a user's values for the ingress-nginx chart.

Helm replaces lists and strings, so a second values file would erase the user's own. This edits
theirs instead, wherever they keep it. command.py has the steps.
"""

import sys


def warn(message: str) -> None:
    print(f"endpointsync: warning: {message}", file=sys.stderr)
