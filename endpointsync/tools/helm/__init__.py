"""`endpointsync helm-values`: adds endpointsync to a user's values for the ingress-nginx chart.

endpointsync needs items in the chart's lists of volumes and containers, and lines in its nginx
snippets. Helm does not merge lists or strings, so a second values file with those would erase the
user's own. This command prints an edited copy of the user's file instead, be that plain values or a
resource such as a Flux HelmRelease. command.py has the steps.
"""

import sys


def warn(message: str) -> None:
    print(f"endpointsync: warning: {message}", file=sys.stderr)
