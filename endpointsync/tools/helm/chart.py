"""Reads from the ingress-nginx chart's values how the controller will run, so that `helm-values`
can make endpointsync's containers ("ours") match: in user, QoS class, chroot and ServiceAccount
token.

The values come from up to three sources:

 * `values` are the user's own, with the computed ones beneath them.
 * `computed` is the output of `helm get values --all`, if the user has given it.
 * `parameters` are single values that override the rest, like Helm's --set. Their names start at
   the top chart, so `keys` is the path from there to ingress-nginx if that is a subchart.

An `Unquoted` is a number or a boolean that was written without quotes.
"""

import re
from typing import Any

from endpointsync.nginx.snippets import include_line
from endpointsync.tools.helm.yaml_read import Unquoted, at, overlay

# The lists under `controller` to which endpointsync adds items.
LISTS = ("extraVolumes", "extraVolumeMounts", "extraInitContainers", "extraContainers")
_USUAL_USER = {"runAsUser": Unquoted("101"), "runAsGroup": Unquoted("82")}
# Those of the chart's defaults that matter here.
_DEFAULTS = {"image": _USUAL_USER, "resources": {"requests": {"cpu": "100m", "memory": "90Mi"}}}
# Matches the name of a parameter that would replace one of those lists, or an nginx snippet.
_OUR_KEYS = (
    rf"controller(\.config)?$|controller\.({'|'.join(LISTS)}|config\.(http|stream)-snippet)\b"
)
_TOKEN_DIRECTORY = re.compile(r"(/var)?/run/secrets/kubernetes\.io/serviceaccount(/.*)?")


def _with_parameters(values: Any, parameters: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for name, value in parameters.items():
        if overrides_ours(name, keys):
            continue  # Its value must not be copied into the user's lists and snippets.
        value = Unquoted(value) if value in ("true", "false") else value
        for key in reversed(re.split(r"(?<!\\)\.", name)):
            value = {key: value}
        values = overlay(values, at(value, *keys) or {})
    return values


def effective(values: Any, computed: Any, parameters: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Returns the values that the chart will see: its defaults, the values, then the parameters."""
    # Computed values already have the chart's defaults, except those that the user has removed.
    # Adding the defaults again would bring those back.
    defaults = {} if at(computed, "controller", "image") else {"controller": _DEFAULTS}
    values = overlay(defaults, {key: each for key, each in values.items() if each is not None})
    return _with_parameters(values, parameters, keys)


def sets_resources(
    values: Any, computed: Any, parameters: dict[str, Any], keys: tuple[str, ...]
) -> bool:
    """Whether the controller's resources are known. If not, `effective` only assumes the chart's
    defaults for them."""
    controller = at(_with_parameters(values, parameters, keys), "controller")
    is_set = isinstance(controller, dict) and "resources" in controller
    return is_set or bool(at(computed, "controller", "image"))


def overrides_ours(parameter: str, keys: tuple[str, ...]) -> bool:
    """Whether a parameter replaces one of our lists or snippets."""
    above = "".join(re.escape(f"{key}.") for key in keys)
    return bool(re.match(f"{above}({_OUR_KEYS})", parameter))


def switch(value: Any) -> bool | None:
    """Reads a boolean value. Returns None if it is unclear: a template's variable, or "false" in
    quotes, which the chart takes for true."""
    if str(value).lower() in ("true", "yes", "on", "y"):
        return True
    is_off = isinstance(value, Unquoted) and str(value).lower() in ("false", "no", "off", "n")
    return False if is_off or not value else None


def is_chroot(values: Any) -> bool | None:
    return switch(at(values, "controller", "image", "chroot"))


def sets_chroot(values: Any) -> bool:
    return at(values, "controller", "image", "chroot") is not None


def obstacle(values: Any) -> str:
    """Says why endpointsync might not work if it were added to these values, or returns ""."""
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
    """Returns the pod's QoS class without our containers, judged by the controller's resources."""
    resources = at(values, "controller", "resources")
    pairs = [(at(resources, "requests", n), at(resources, "limits", n)) for n in ("cpu", "memory")]
    if not any(request or limit for request, limit in pairs):
        return "BestEffort"
    if all(limit for _, limit in pairs) and all(_is_equal(*pair) for pair in pairs):
        return "Guaranteed"
    return "Burstable"


def user(values: Any) -> dict[str, Any]:
    """Returns the runAsUser and runAsGroup for our containers, which are the controller's unless
    that runs as root. A value is None where the controller has none. The pod's security context or
    OpenShift then sets it for all containers."""
    controller = at(values, "controller")
    source = at(controller, "containerSecurityContext") or at(controller, "image")
    found = {key: at(source, key) for key in _USUAL_USER}
    if str(found["runAsUser"] or at(controller, "podSecurityContext", "runAsUser")) == "0":
        return _USUAL_USER  # we never need root
    return found


def token_mounts(values: Any) -> list[dict[str, Any]]:
    """Returns the controller's explicit mounts of a ServiceAccount token. Users add those when the
    automatic mount is off, and the sidecar then needs them too."""
    mounts = at(values, "controller", "extraVolumeMounts") or []
    return [each for each in mounts if _TOKEN_DIRECTORY.fullmatch(str(at(each, "mountPath")))]
