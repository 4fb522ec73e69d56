"""What the chart's values say about the controller, where our containers must follow it."""

import re
from typing import Any

from endpointsync.nginx.snippets import include_line
from endpointsync.tools.helm.yaml_read import Bare, at, overlay

LISTS = ("extraVolumes", "extraVolumeMounts", "extraInitContainers", "extraContainers")
_USUAL_USER = {"runAsUser": Bare("101"), "runAsGroup": Bare("82")}
# Those of the chart's defaults that matter here.
_DEFAULTS = {"image": _USUAL_USER, "resources": {"requests": {"cpu": "100m", "memory": "90Mi"}}}
_OUR_KEYS = (
    rf"controller(\.config)?$|controller\.({'|'.join(LISTS)}|config\.(http|stream)-snippet)\b"
)
_TOKEN_DIRECTORY = re.compile(r"(/var)?/run/secrets/kubernetes\.io/serviceaccount(/.*)?")


def _with_parameters(values: Any, parameters: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for name, value in parameters.items():
        if overrides_ours(name, keys):
            continue  # Its value must not be copied into the user's lists and snippets.
        value = Bare(value) if value in ("true", "false") else value
        for key in reversed(re.split(r"(?<!\\)\.", name)):
            value = {key: value}
        values = overlay(values, at(value, *keys) or {})
    return values


def effective(values: Any, computed: Any, parameters: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """What the chart will see. `keys` lead from the parameters' names to the chart."""
    # Computed values have the chart's defaults in them already, less those that were removed.
    defaults = {} if at(computed, "controller", "image") else {"controller": _DEFAULTS}
    values = overlay(defaults, {key: each for key, each in values.items() if each is not None})
    return _with_parameters(values, parameters, keys)


def sets_resources(
    values: Any, computed: Any, parameters: dict[str, Any], keys: tuple[str, ...]
) -> bool:
    """Whether we see the controller's resources, and do not just assume the chart's defaults."""
    controller = at(_with_parameters(values, parameters, keys), "controller")
    is_set = isinstance(controller, dict) and "resources" in controller
    return is_set or bool(at(computed, "controller", "image"))


def overrides_ours(parameter: str, keys: tuple[str, ...]) -> bool:
    """Whether a parameter replaces one of our lists or snippets."""
    above = "".join(re.escape(f"{key}.") for key in keys)
    return bool(re.match(f"{above}({_OUR_KEYS})", parameter))


def switch(value: Any) -> bool | None:
    """None if it is unclear: a variable, or "false" in quotes, which the chart takes for true."""
    if str(value).lower() in ("true", "yes", "on", "y"):
        return True
    is_off = isinstance(value, Bare) and str(value).lower() in ("false", "no", "off", "n")
    return False if is_off or not value else None


def is_chroot(values: Any) -> bool | None:
    return switch(at(values, "controller", "image", "chroot"))


def sets_chroot(values: Any) -> bool:
    return at(values, "controller", "image", "chroot") is not None


def obstacle(values: Any) -> str:
    """Why ours may not be in effect with these values."""
    if is_chroot(values) is None:
        return (
            "our mount's path depends on controller.image.chroot, which must be true or false,"
            " without quotes; set it so for this run, and afterwards put your variable back"
        )
    if other := at(values, "controller", "extraArgs", "configmap"):
        return (
            f"extraArgs.configmap makes the controller read {other}, and not controller.config;"
            f" add `{include_line('http')}` to the http-snippet there, and take the flag out of"
            " your values for this run"
        )
    return ""


def _is_equal(request: Any, limit: Any) -> bool:
    if request is None or request == limit:  # an absent request becomes the limit
        return True
    from kubernetes.utils.quantity import parse_quantity  # it takes a second to load

    try:
        return bool(parse_quantity(str(request)) == parse_quantity(str(limit)))
    except ValueError:  # two variables
        return False


def qos_class(values: Any) -> str:
    """The pod's QoS class without us."""
    resources = at(values, "controller", "resources")
    pairs = [(at(resources, "requests", n), at(resources, "limits", n)) for n in ("cpu", "memory")]
    if not any(request or limit for request, limit in pairs):
        return "BestEffort"
    if all(limit for _, limit in pairs) and all(_is_equal(*pair) for pair in pairs):
        return "Guaranteed"
    return "Burstable"


def user(values: Any) -> dict[str, Any]:
    """Its runAsUser and runAsGroup. Where it has none, the pod or OpenShift sets them for all."""
    controller = at(values, "controller")
    source = at(controller, "containerSecurityContext") or at(controller, "image")
    found = {key: at(source, key) for key in _USUAL_USER}
    if str(found["runAsUser"] or at(controller, "podSecurityContext", "runAsUser")) == "0":
        return _USUAL_USER  # we never need root
    return found


def token_mounts(values: Any) -> list[dict[str, Any]]:
    """Its mounts of a ServiceAccount token that Kubernetes does not mount by itself."""
    mounts = at(values, "controller", "extraVolumeMounts") or []
    return [each for each in mounts if _TOKEN_DIRECTORY.fullmatch(str(at(each, "mountPath")))]
