"""Recognises Helm values that are for another ingress controller, so that `helm-values` does not
add endpointsync to them. The charts of F5 and HAProxy have a `controller` key, as ingress-nginx's
has."""

import re
from typing import Any

from endpointsync.tools.helm.yaml_read import at

_F5 = "F5's nginx-ingress"
_IMAGES = {_F5: r"(^|/)(nginx/nginx-ingress|nginx-plus-ingress)$", "HAProxy's": r"haproxy"}
# ingress-nginx's chart reads none of these under `controller`.
_F5_KEYS = (
    "nginxplus",
    "appprotect",
    "enableCustomResources",
    "enableSnippets",
    "enableTLSPassthrough",
    "globalConfiguration",
    "defaultTLS",
    "wildcardTLS",
    "nginxStatus",
    "config.entries",
    "ingressClass.name",
)


def by_image(values: Any) -> str:
    """Names the other chart if the controller's image belongs to one, or returns ""."""
    image = str(at(values, "controller", "image", "repository"))
    for owner, pattern in _IMAGES.items():
        if re.search(pattern, image):
            return f"the image {image} belongs to another chart, {owner}"
    return ""


def by_key(values: Any) -> str:
    """Names the other chart if the values have a key that only that chart reads, or returns "".
    This is weaker evidence than the image, because the user may have copied the key in by
    mistake."""
    for key in _F5_KEYS:
        if at(values, "controller", *key.split(".")) is not None:
            return (
                f"controller.{key} belongs to another chart, {_F5} (if these values are"
                " ingress-nginx's after all, delete that key)"
            )
    return ""
