"""Whether to enforce, from the sums of a report. `fleet` asks this of its totals too."""

from typing import Any


def verdict(report: Any) -> str:
    shadow, enforce = report["shadow"], report["enforce"]
    failed, cold = shadow["failed_on_removed_pods"], shadow["cold_pods"]
    if failed is None and enforce["failed_on_removed_pods"] is None:
        return "None, because no request was counted."
    if failed is None:
        return "It already enforces. Nothing in this period was in shadow mode."
    if cold and failed <= cold:
        return "Not yet. New pods failed requests, so fix their readiness probes first."
    if failed:
        gain = f"{failed:,} {'request' if failed == 1 else 'requests'} failed on removed pods"
        return f"Enforce. In shadow mode, {gain}." + " Fix the new pods' probes too." * bool(cold)
    if not shadow["changes"]:
        return "Too early to say: no pod has changed in shadow mode. Measure over some deploys."
    return "Little to gain so far, and no risk was seen: no request failed on a removed pod."
