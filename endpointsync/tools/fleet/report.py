"""`fleet report`: merges the reports of all ingress-nginx pods (*replicas*) into one.

A report says what the ingress controller's *lag*, its delay in sending nginx a change of pods, has
cost. Each replica serves its own requests, so the counts of requests are summed. But every replica
sees the same changes and deploys, so for those, and for lags, the highest figure stands for all.

A *part* is one set of figures: for shadow mode, for enforce mode, for both, or for one Service. A
*cold* pod has failed a request in its first seconds of being ready. A list is *cut* if it leaves
some names out. The total has the shape of one replica's report, so the same code prints it.
"""

from collections.abc import Iterator, Sized
from typing import Any

from endpointsync.api.verdict import verdict
from endpointsync.commands import text
from endpointsync.commands.report import figure_lines, verdict_lines
from endpointsync.tools.fleet.merging import Answers, Merged

_MOST_AFFECTED = 10
_REQUESTS = (
    "failed_on_removed_pods",
    "failed_on_other_pods",
    "requests_to_removed_pods",
    "estimated_requests_spared",
)
_KINDS_OF_FAILURE = ("failed_while_held_back", "failed_while_empty", "failed_before_listed")
_SEEN_BY_ALL = ("changes", "deploys", "deploys_held_back", "cold_pods", "waits")
_HIGHEST = (
    "seconds",
    "shadow_seconds",
    "enforce_seconds",
    "covered_seconds",
    "unposted_changes",
    "controller_behind_seconds",
)


def _requests(parts: list[Any]) -> dict[str, int | None]:
    """Sums the counts of requests. A count stays None if no replica has measured it, so that nobody
    reads that as "no request failed"."""
    sums = {}
    for name in _REQUESTS:
        counted = [each[name] for each in parts if each[name] is not None]
        sums[name] = sum(counted) if counted else None
    counting = [each for each in parts if each["failed_on_removed_pods"] is not None]
    return sums | {name: _sum_of_all(counting, name) for name in _KINDS_OF_FAILURE}


def _sum_of_all(parts: list[Any], name: str) -> int | None:
    """Sums a figure, or returns None if any replica lacks it, because the sum would be too low."""
    figures = [each.get(name) for each in parts]
    return sum(figures) if figures and None not in figures else None


def _highest(parts: list[Any]) -> dict[str, int | None]:
    """Returns the highest of each figure that all replicas see alike. A replica of an older version
    may lack one, and is then ignored for that figure."""
    return {
        name: max((each[name] for each in parts if name in each), default=None)
        for name in _SEEN_BY_ALL
    }


def _services(reports: list[Any]) -> list[dict[str, Any]]:
    by_service: dict[str, list[Any]] = {}
    for report in reports:
        for each in report["services"]:
            by_service.setdefault(each["service"], []).append(each)
    services: list[dict[str, Any]] = [
        {
            "service": service,
            **_highest(parts),
            "worst_lag_seconds": max(each["worst_lag_seconds"] for each in parts),
            **_requests(parts),
        }
        for service, parts in by_service.items()
    ]
    ranking = (*_REQUESTS, "worst_lag_seconds", "changes")  # as on one replica
    services.sort(key=lambda each: [each[name] or 0 for name in ranking], reverse=True)
    return services


def _is_cut(parts: list[Any], name: str, merged: Sized) -> bool:
    """Whether the merged list `name` leaves something out. A replica of an older version does not
    say whether it has cut its own list, so a full list counts as cut."""
    own = (each.get(f"{name}_cut", len(each[name]) >= _MOST_AFFECTED) for each in parts)
    return len(merged) > _MOST_AFFECTED or any(own)


def _part(parts: list[Any]) -> dict[str, Any]:
    services = _services(parts)
    return {
        **_highest(parts),
        **_requests(parts),
        "services": services[:_MOST_AFFECTED],
        "services_cut": _is_cut(parts, "services", services),
    }


def _risks(shadows: list[Any]) -> dict[str, Any]:
    cold, waiting = (
        sorted({item for each in shadows for item in each[name]})
        for name in ("cold_pod_names", "waiting_services")
    )
    return {
        "cold_pod_names": cold[:_MOST_AFFECTED],
        "waiting_services": waiting[:_MOST_AFFECTED],
        "waiting_services_cut": _is_cut(shadows, "waiting_services", waiting),
    }


def _total(answers: Answers) -> dict[str, Any]:
    reports = list(answers.values())
    slowest = max(answers, key=lambda replica: answers[replica]["lag"]["worst_seconds"] or -1)
    problems = [f"{name}: {each['problem']}" for name, each in answers.items() if each["problem"]]
    shadows = [each["shadow"] for each in reports]
    gaps = [
        gap | {"replica": name, "meaning": f"on {name}, {gap['meaning']}"}
        for name, each in answers.items()
        for gap in each["gaps"]
    ]
    total = {
        "version": " and ".join(sorted({each["version"] for each in reports})),
        "mode": " and ".join(sorted({each["mode"] for each in reports})),
        "problem": "; ".join(problems),
        "since": min(each["since"] for each in reports),
        "until": max(each["until"] for each in reports),
        **{name: max(each[name] for each in reports) for name in _HIGHEST},
        "lag": answers[slowest]["lag"] | {"replica": slowest},
        "gaps": gaps,
        "shorter_gaps": sum(each["shorter_gaps"] for each in reports),
        "requests": _sum_of_all(reports, "requests"),
        **_part(reports),
        "shadow": _part(shadows) | _risks(shadows),
        "enforce": _part([each["enforce"] for each in reports]),
    }
    # The verdict weighs cold pods against failures that are summed over the replicas, so it needs
    # the cold pods summed too.
    return total | {"verdict": verdict(total, sum(each["cold_pods"] for each in shadows))}


def _replica_lines(answers: Answers) -> Iterator[str]:
    rows = [
        ["REPLICA", "MODE", "COVERS", "CHANGES", "WORST LAG", "TO REMOVED PODS", "FAILED THERE"]
    ]
    for replica, each in answers.items():
        worst = each["lag"]["worst_seconds"]
        rows.append(
            [
                replica,
                each["mode"],
                text.duration(each["covered_seconds"]),
                each["changes"],
                "-" if worst is None else text.duration(worst),
                each["requests_to_removed_pods"],
                each["failed_on_removed_pods"],
            ]
        )
    return text.table(rows)


def merge(answers: Answers) -> Merged:
    total = _total(answers)
    lines = [
        *figure_lines(total),
        "",
        *_replica_lines(answers),
        "Requests are summed over these replicas. Deploys, changes and lags are the worst one's.",
        *verdict_lines(total),
    ]
    facts = {
        replica: {"version": each["version"], "mode": each["mode"]}
        for replica, each in answers.items()
    }
    return Merged(lines, facts=facts, fields=total)
