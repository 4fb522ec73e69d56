"""Writes the last paragraph of `report`, which advises whether to go from shadow to enforce mode.

In shadow mode the sidecar only measures, and in enforce mode nginx uses its lists of pods. A report
has a *part* with the figures of each mode. The paragraph repeats the figures that it rests on, so
that it can be pasted alone.

A *removed* pod is one that Kubernetes no longer calls ready. A new pod is *held back* until nginx
has loaded a changed Ingress, ConfigMap or Service. A *cold* pod turned ready too soon, and failed
requests in its first seconds. Enforcing sends requests to such a pod earlier, which is its risk.

`fleet report` passes in the totals of all replicas. There, a figure is None if a replica of an
older version does not give it.
"""

from collections.abc import Iterator
from typing import Any

# Roughly how many requests a cold pod fails on each replica in enforce mode.
_COLD_POD_REQUESTS = 3


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def preventable(part: Any) -> int | None:
    """Counts the requests that failed on removed pods although the sidecar had a ready pod for
    them. Returns None if the figures for that are missing."""
    remaining = part.get("failed_while_held_back"), part.get("failed_while_empty")
    return None if None in remaining else part["failed_on_removed_pods"] - sum(remaining)


def _period(report: Any) -> str:
    since, until = (report[name][:19].replace("T", " ") for name in ("since", "until"))
    facts = []
    if report["requests"] is not None:
        facts.append(f"nginx took about {_count(report['requests'], 'request')}")
    if (deploys := report["deploys"]) is not None:
        facts.append(f"there {'was' if deploys == 1 else 'were'} {_count(deploys, 'deploy')}")
    return f"From {since} to {until} UTC, {' and '.join(facts) or 'failures were counted'}."


def _remaining(part: Any, were: str) -> str:
    """Words the failures that enforcing does not prevent. `were` is the verb, such as "would have
    been"."""
    reasons = []
    if held_back := part["failed_while_held_back"]:
        deploys = f"{part['deploys_held_back']:,} of {_count(part['deploys'], 'deploy')}"
        until = "until nginx had loaded a change of rules"
        reasons.append(f"{held_back:,} while new pods {were} held back {until} ({deploys})")
    if empty := part["failed_while_empty"]:
        reasons.append(f"{empty:,} while the Service had no ready pod")
    return ", and ".join(reasons)


def _failures(part: Any, mode: str) -> str:
    failed = part["failed_on_removed_pods"]
    requests = _count(failed, "request") if failed else "no request"
    return f"In {mode} mode, {requests} failed on pods that Kubernetes had removed."


def _forecast(shadow: Any) -> Iterator[str]:
    failed, prevented = shadow["failed_on_removed_pods"], preventable(shadow)
    yield _failures(shadow, "shadow")
    if failed and prevented is None:
        yield "A replica of an older version cannot say how many of them enforcing would prevent."
    elif failed and prevented == failed:
        yield f"Enforcing would have prevented {'all of them' if failed > 1 else 'that'}."
    elif failed:
        yield f"Enforcing would have prevented about {prevented:,} of them."
        yield f"About {failed - prevented:,} would remain: {_remaining(shadow, 'would have been')}."
    if unlisted := shadow["failed_before_listed"]:
        yield (
            f"Enforcing would{' also' * bool(prevented)} have served {_count(unlisted, 'request')}"
            " that got 503 because the controller had yet to list any of the ready pods."
        )
    if others := shadow["failed_on_other_pods"]:
        yield f"Enforcing does not help the {_count(others, 'request')} that failed on other pods."
    if cold := shadow["cold_pods"]:
        yield (
            f"{_count(cold, 'new pod')} failed requests just after turning ready. When enforcing,"
            " such a pod costs a few requests for each replica, so fix the readiness probes."
        )


def _advice(shadow: Any, cold_pods: int) -> str:
    prevented = preventable(shadow)
    gain = shadow["failed_on_removed_pods"] if prevented is None else prevented
    gain += shadow["failed_before_listed"] or 0
    if cold_pods and gain <= cold_pods * _COLD_POD_REQUESTS:
        return "Not yet. Pods that are ready too soon could cost as much as enforcing saves."
    if gain:
        return "Enforce."
    if not shadow["changes"]:
        return "Too early to say: no pod has changed in shadow mode. Measure over some deploys."
    return "Little to gain so far, and no risk was seen."


def verdict(report: Any, cold_pods: int) -> str:
    """Returns the paragraph for a report.

    `cold_pods` must count a cold pod once for each replica that has seen it fail, because it is
    weighed against failures that are summed over the replicas too.
    """
    shadow, enforce = report["shadow"], report["enforce"]
    if shadow["failed_on_removed_pods"] is not None:
        return " ".join([_advice(shadow, cold_pods), _period(report), *_forecast(shadow)])
    if enforce["failed_on_removed_pods"] is None:
        return "None, because no request was counted."
    sentences = ["It already enforces.", _period(report), _failures(enforce, "enforce")]
    if preventable(enforce) is not None and (reasons := _remaining(enforce, "were")):
        sentences.append(f"No ready pod could take {reasons}.")
    return " ".join(sentences)
