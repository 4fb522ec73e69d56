"""Whether to enforce, as a paragraph that stands alone. `fleet` asks this of its totals too.

In those totals, a figure is None if a replica of an older version does not give it.
"""

from collections.abc import Iterator
from typing import Any

_COLD_POD_REQUESTS = 3  # that a pod which is ready too soon fails on each replica, roughly


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def preventable(part: Any) -> int | None:
    """Of the requests that failed on removed pods, those for which we had a ready pod."""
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
    """`cold_pods` counts a pod that was ready too soon once for each replica that has seen it
    fail, because the failures that it is weighed against are summed over the replicas too."""
    shadow, enforce = report["shadow"], report["enforce"]
    if shadow["failed_on_removed_pods"] is not None:
        return " ".join([_advice(shadow, cold_pods), _period(report), *_forecast(shadow)])
    if enforce["failed_on_removed_pods"] is None:
        return "None, because no request was counted."
    sentences = ["It already enforces.", _period(report), _failures(enforce, "enforce")]
    if preventable(enforce) is not None and (reasons := _remaining(enforce, "were")):
        sentences.append(f"No ready pod could take {reasons}.")
    return " ".join(sentences)
