"""What requests see while the controller posts a list with one change, again and again."""

import json
import multiprocessing
import statistics
import time

from benchmarks.rig import Figures, Rig, background, sides, spread
from benchmarks.rolling import traffic
from tests.lab import web
from tests.lab.apps import address, address_number
from tests.lab.load import Sample
from tests.lab.process import memory_mib, until

_MOVED = "controllers-own"  # a backend without a Service, which only a post can move
_WARM_UP, _MOST_POSTS = 3, 1000


def _arrival(samples: list[Sample], number: int) -> float:
    """When the last worker first answered from this post or a later one."""
    first: dict[int, float] = {}
    for sample in samples:
        if sample.host == _MOVED and address_number(sample.outcome) >= number:
            first.setdefault(sample.worker, sample.ended)
    assert first.keys() == {sample.worker for sample in samples}, f"post {number} never arrived"
    return max(first.values())


def stall(rig: Rig, post: bytes) -> Figures:
    # Over ten posts, either interval passes through every phase of the workers' one-second poll.
    interval, count = 3.3 if len(rig.apps) > 10_000 else 1.1, rig.scaled(10)
    template = json.JSONDecoder().raw_decode(post[1:10_000].decode())[0] | {"name": _MOVED}
    del template["service"]
    posted_at = multiprocessing.RawArray("d", _MOST_POSTS)

    def repost(number: int) -> None:
        moved = template | {"endpoints": [{"address": address(number), "port": "8080"}]}
        body = b"%b,%b]" % (post[:-1], json.dumps(moved, separators=(",", ":")).encode())
        posted_at[number] = time.monotonic()
        assert web.request(rig.ingress.status_port, "/configuration/backends", body).status == 201

    figures: Figures = {"backends": len(rig.apps), "post_mib": round(len(post) / 2**20, 1)}
    for side in sides(with_stock=True):
        rig.become(side)
        with background(repost, interval) as posts:
            until(lambda: posts() >= _WARM_UP, 60)
            with traffic(rig, [rig.apps[1].host, _MOVED], 0.001) as samples:
                until(lambda: posts() > _WARM_UP + count + 1, 120)
        measured = range(_WARM_UP, _WARM_UP + count)
        assert all(isinstance(sample.outcome, str) for sample in samples)
        longest = [
            max(s.ended - s.began for s in samples if posted_at[n] <= s.ended < posted_at[n + 1])
            for n in measured
        ]
        arrivals = [_arrival(samples, n) - posted_at[n] for n in measured]
        figures[side] = spread(longest) | {
            "arrival": spread(arrivals) | {"mean_ms": round(statistics.mean(arrivals) * 1000)},
            "worker_peak_mib": round(max(memory_mib(p, "VmHWM") for p in rig.ingress.workers())),
        }
    return figures
