"""Deployments roll behind a slow controller, while review apps come and go.

A stock ingress pod and one with endpointsync serve the same cluster, and get the same requests at
the same moments. deploy_rows.py has what happens beside each rollout.
"""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import deploy_rows
from benchmarks.deploy_load import ANSWER_SECONDS, Client, load
from benchmarks.deploy_rows import Deployment, Row, Stage
from benchmarks.rig import Figures, progress
from tests.lab.apps import address
from tests.lab.churn import slow_and_busy
from tests.lab.process import until
from tests.lab.session import Lab
from tests.lab.sidecar import own_pod

_SEED = 31  # the first syncs take 5, 9 and 19 s
_BEFORE_SECONDS, _AFTER_SECONDS = 2, 10  # of load, around the deploys
_MOST_BEHIND_SECONDS = 1
_SNIPPETS = {"allow_snippet_annotations": "true", "annotations_risk_level": "Critical"}


def _client(row: Row, web: Deployment) -> Client:
    urls = {
        side: f"https://127.0.0.1:{each.https_port}/"
        if row.uses_https
        else f"http://127.0.0.1:{each.port}/"
        for side, each in web.stage.ingresses.items()
    }
    return Client(urls, web.app.host, row.when_full)


def _round(rows: dict[str, Row], apps: dict[str, Deployment], scale: float) -> Figures:
    """Deploys these rows at once, under load."""
    progress(f"  {', '.join(rows)}")

    def play(name: str) -> None:
        time.sleep(max(ANSWER_SECONDS) if rows[name].when_full else _BEFORE_SECONDS)
        rows[name].play(apps[name])

    with load({name: _client(row, apps[name]) for name, row in rows.items()}) as figures:
        with ThreadPoolExecutor(len(rows)) as pool:
            list(pool.map(play, rows))
        time.sleep(max(1, _AFTER_SECONDS * scale))
    if (behind := max(row["client_behind_s"] for row in figures.values())) > _MOST_BEHIND_SECONDS:
        progress(f"  the clients fell {behind} s behind, so repeat this on a quieter machine")
    return figures


def _await_syncs(stage: Stage, count: int) -> None:
    """Returns when each controller has begun to test so many more versions of nginx.conf."""
    goals = {each.pace.test: each.pace.test.arrivals + count for each in stage.ingresses.values()}
    until(lambda: all(gate.arrivals >= goal for gate, goal in goals.items()), 180, 0.1)


def _break_config(stage: Stage) -> None:
    """From now on someone's snippet fails each sync, so the controllers post nothing."""
    for ingress in stage.ingresses.values():
        ingress.slow(0)
    stage.lab.app("broken", [], {"configuration-snippet": "broken;"})
    _await_syncs(stage, 2)  # the first may have read the cluster before the snippet


def compare(lab: Lab, scale: float) -> Figures:
    """For each row and side, the requests, and how many of them failed or were delayed."""
    quick = deploy_rows.slow_answers("quick")
    # Slow answers have a round of their own, because a busy client would delay them.
    slow = [deploy_rows.SIDE_BY_SIDE, deploy_rows.slow_answers("slow"), deploy_rows.USE_GZIP]
    broken = [deploy_rows.ROLLBACK, deploy_rows.PAUSE]
    rows = {name: row for each in (quick, *slow, *broken) for name, row in each.items()}
    with lab.pod(0) as (ours, sidecar), lab.pod(1) as (stock, _):
        stage = Stage(lab, {"endpointsync": ours, "stock": stock}, sidecar)
        lab.cluster.start_slice_controller()
        lab.app("other", [address(61_000)], exposed=False)
        apps = {name: deploy_rows.deploy(stage, name, row) for name, row in rows.items()}
        sidecar.install()
        for ingress in (ours, stock):
            ingress.flags, ingress.free, ingress.serves_https = [], True, True  # the defaults
            ingress.configure(**_SNIPPETS)
            ingress.configure_streams()
        lab.cluster.each(lambda each: each.sync(), (ours, stock))
        own_pod(lab, sidecar, *ours.watched_objects(), "--watch-ingress-without-class")
        sidecar.start()

        figures = _round(quick, apps, scale)
        with slow_and_busy(lab, ours, stock, seed=_SEED):
            for each in slow:
                figures |= _round(each, apps, scale)
            _break_config(stage)
            for each in broken:
                figures |= _round(each, apps, scale)
    return figures
