"""What the chart's values say about the controller, where our containers must follow it."""

import re
from typing import Any, Literal

from endpointsync.commands import CommandError
from endpointsync.commands.values_file import at

Quality = Literal["Guaranteed", "Burstable", "BestEffort"]

# Those of the chart's defaults that matter here.
DEFAULTS = {
    "controller": {
        "image": {"runAsUser": 101, "runAsGroup": 82},
        "resources": {"requests": {"cpu": "100m", "memory": "90Mi"}},
    }
}
_TESTED_MINORS = range(9, 16)
_TESTED_CHART_MINORS = range(8, 16)  # chart 4.8 has the controller 1.9
_TOKEN_DIRECTORY = re.compile(r"(/var)?/run/secrets/kubernetes\.io/serviceaccount(/.*)?")


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "yes", "on", "y")


def is_chroot(values: Any) -> bool:
    return _is_true(at(values, "controller", "image", "chroot"))


def _is_equal(request: Any, limit: Any) -> bool:
    if request is None or request == limit:  # an absent request becomes the limit
        return True
    from kubernetes.utils.quantity import parse_quantity  # it takes a second to load

    try:
        return bool(parse_quantity(request) == parse_quantity(limit))
    except ValueError as error:
        raise CommandError(f"controller.resources in your values: {error}") from error


def quality(values: Any) -> Quality:
    """The pod's QoS class without us."""
    resources = at(values, "controller", "resources")
    pairs = [
        (at(resources, "requests", name), at(resources, "limits", name))
        for name in ("cpu", "memory")
    ]
    if not any(request or limit for request, limit in pairs):
        return "BestEffort"
    if all(limit for _, limit in pairs) and all(_is_equal(*pair) for pair in pairs):
        return "Guaranteed"
    return "Burstable"


def user(values: Any) -> dict[str, Any]:
    """Its runAsUser and runAsGroup. Where it has none, the pod or OpenShift sets them for all."""
    controller = at(values, "controller")
    source = at(controller, "containerSecurityContext") or at(controller, "image")
    found = {key: at(source, key) for key in ("runAsUser", "runAsGroup")}
    if str(found["runAsUser"] or at(controller, "podSecurityContext", "runAsUser")) == "0":
        return {"runAsUser": 101, "runAsGroup": 82}  # we never need root
    return {key: value for key, value in found.items() if value is not None}


def token_mounts(values: Any) -> list[dict[str, Any]]:
    """Its mounts of a ServiceAccount token that Kubernetes does not mount by itself."""
    mounts = at(values, "controller", "extraVolumeMounts") or []
    return [each for each in mounts if _TOKEN_DIRECTORY.fullmatch(str(at(each, "mountPath")))]


def token_warning(values: Any) -> str:
    automatic = at(values, "serviceAccount", "automountServiceAccountToken")
    if automatic is None or _is_true(automatic) or token_mounts(values):
        return ""
    return "the values mount no ServiceAccount token; give the sidecar the controller's"


def version_warning(values: Any, chart_version: str) -> str:
    tag = str(at(values, "controller", "image", "tag") or "")
    if tag:
        what, text, major, minors = f"the controller's tag {tag}", tag, 1, _TESTED_MINORS
    else:
        what, text, major, minors = f"chart {chart_version}", chart_version, 4, _TESTED_CHART_MINORS
    found = re.match(r"[v~]?(\d+)\.(\d+)", text)
    if not found or (int(found[1]) == major and int(found[2]) in minors):
        return ""
    return f"{what} is not a supported version: ingress-nginx 1.9 to 1.15, in chart 4.8 to 4.15"
