"""Sends an operator to `fleet` who runs one of the pod's commands on their own machine."""

import asyncio
import os

from endpointsync.commands import CommandError
from endpointsync.commands.client import ask
from endpointsync.config.local import PREFIX, Local


def _is_outside_a_pod(settings: Local) -> bool:
    """The kubelet gives every container the API server's address."""
    has_volume = f"{PREFIX}LUA_DIR" in os.environ or os.path.isdir(settings.lua_dir)
    return not has_volume and not os.environ.get("KUBERNETES_SERVICE_HOST")


def refuse_without_a_sidecar(settings: Local, command: str) -> None:
    """A sidecar may answer outside a pod too, through `kubectl port-forward`."""
    if _is_outside_a_pod(settings):
        try:
            asyncio.run(ask(settings, "status"))
        except CommandError as error:
            raise CommandError(
                f"{error}\n`{command}` runs in an ingress pod, and this is none. From your own"
                f" machine, use `endpointsync fleet {command} -n NAMESPACE`, with the controller's"
                " namespace."
            ) from error
