"""Finds Helm values that the ingress-nginx chart accepts, but that will not work with endpointsync
as the user expects. `helm-values` prints a warning for each, with the fix."""

import re
from collections.abc import Iterator
from typing import Any

from endpointsync.config.settings import Settings
from endpointsync.tools.helm import chart
from endpointsync.tools.helm.our_values import find
from endpointsync.tools.helm.yaml_read import Unquoted, at

# The maps whose values the chart renders as text.
_TEXT_MAPS = re.compile(r"config|extraArgs|nodeSelector|\w*([aA]nnotations|[lL]abels|Headers)")
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def large_numbers(values: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the map and the key of each unquoted number of seven digits or more that ends up as
    text. Helm reads 1048576 from a file as a float, which the chart prints as 1.048576e+06."""
    for name, part in values.items() if isinstance(values, dict) else ():
        yield from large_numbers(part)
        for key in part if isinstance(part, dict) and _TEXT_MAPS.fullmatch(name) else ():
            if isinstance(part[key], Unquoted) and re.fullmatch(r"-?[1-9]\d{6,}", str(part[key])):
                yield part, key


def _seconds(duration: Any) -> float:
    """Converts a duration in nginx's spelling, such as 1h30m, to seconds."""
    parts = re.findall(r"(\d+(?:\.\d+)?)(ms|[smhdw]?)", str(duration))
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def about(values: Any, sidecar: Any, chart_version: str) -> Iterator[str]:
    """Yields the warnings. `values` are what the chart will see, with endpointsync added, and
    `sidecar` is its container in them."""
    controller = values["controller"]
    tag = str(at(controller, "image", "tag") or "")
    what = f"the controller's tag {tag}" if tag else f"chart {chart_version}"
    supported = r"1\.(9|1[0-5])" if tag else r"4\.([89]|1[0-5])"
    version = re.match(r"[v~]?(\d+\.\d+)", tag or chart_version)
    if version and not re.fullmatch(supported, version[1]):
        yield f"{what} is not a supported version: ingress-nginx 1.9 to 1.15, in chart 4.8 to 4.15"
    automatic = at(values, "serviceAccount", "automountServiceAccountToken")
    if automatic and not chart.switch(automatic) and not chart.token_mounts(values):
        yield "the values mount no ServiceAccount token; give the sidecar the controller's"
    if chart.switch(at(controller, "config", "service-upstream")):
        yield "with service-upstream every backend stays with the controller; remove it from config"
    drain = at(find(at(sidecar, "env"), "ENDPOINTSYNC_DRAIN_SECONDS"), "value")
    timeout = _seconds(at(controller, "config", "worker-shutdown-timeout"))
    if timeout > _seconds(drain or Settings.model_fields["drain_seconds"].default):
        yield (
            "worker-shutdown-timeout lets old workers outlive our updates of a removed backend;"
            f" set ENDPOINTSYNC_DRAIN_SECONDS to {timeout:.0f} in the sidecar's env"
        )
    if at(sidecar, "ports") and chart.switch(at(controller, "networkPolicy", "enabled")):
        yield (
            "the chart's NetworkPolicy blocks the sidecar's port;"
            " apply manifests/monitoring/networkpolicy.yaml"
        )
