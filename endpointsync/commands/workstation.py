"""Points an operator to `endpointsync fleet` if they run a command such as `status` on their own
machine. Such a command asks the sidecar in its own pod, while `fleet` reaches the pods through
kubectl."""

import asyncio
import os

from endpointsync.commands import CommandError
from endpointsync.commands.client import ask
from endpointsync.config.local import PREFIX, LocalSettings


def _is_outside_a_pod(settings: LocalSettings) -> bool:
    """Whether there is neither the sidecar's volume nor KUBERNETES_SERVICE_HOST, which the kubelet
    sets in every container."""
    has_volume = f"{PREFIX}LUA_DIR" in os.environ or os.path.isdir(settings.lua_dir)
    return not has_volume and not os.environ.get("KUBERNETES_SERVICE_HOST")


def refuse_without_a_sidecar(settings: LocalSettings, command: str) -> None:
    """Raises CommandError if this is not a pod and no sidecar answers. It asks first, because a
    sidecar may answer outside a pod too, through `kubectl port-forward`."""
    if _is_outside_a_pod(settings):
        try:
            asyncio.run(ask(settings, "status"))
        except CommandError as error:
            raise CommandError(
                f"{error}\n`{command}` runs in an ingress pod, and this is none. From your own"
                f" machine, use `endpointsync fleet {command} -n NAMESPACE`, with the controller's"
                " namespace."
            ) from error
