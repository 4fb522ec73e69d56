"""`endpointsync fleet`: runs a command on every replica through kubectl, and merges the answers.

A *replica* is one ingress-nginx pod. `fleet` lists those pods, runs the command in each one's
sidecar with `kubectl exec`, and prints one result. It exits 1 if a replica gives no answer, is not
well, or disagrees with the others. It runs on the operator's machine, and reads none of the
sidecar's settings.
"""

import contextlib
import functools
import sys

from endpointsync.commands import CommandError
from endpointsync.commands.client import show
from endpointsync.tools.fleet import arguments, exec_all, output, replicas
from endpointsync.tools.fleet.kubectl import Kubectl


def main(argv: list[str], program: str = "endpointsync fleet") -> int:
    options = arguments.parse(argv, program)
    kubectl = Kubectl(options.kubeconfig, options.context)
    words = arguments.for_replica(options)
    understands = functools.partial(output.understands, options.command)
    try:
        found = replicas.find(kubectl, options.namespace, options.selector)
        replies = exec_all.ask_all(kubectl, found, words, options.timeout, understands)
    except CommandError as error:
        # kubectl's errors may quote text from the cluster, so `show` escapes control characters.
        with contextlib.redirect_stdout(sys.stderr):
            show([f"endpointsync: {error}"], False, iter)
        return 1
    except KeyboardInterrupt:
        return 130
    document, lines = output.summarise(options.command, replies)
    show(document, options.as_json, lambda _: lines)
    return 0 if document["ok"] else 1


def plugin() -> int:
    """The entry point of `kubectl-endpointsync`, which offers `fleet` as a kubectl plugin."""
    return main(sys.argv[1:], "kubectl endpointsync")
