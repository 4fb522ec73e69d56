"""What each controller has posted. nginx records that, since a post can last only a moment."""

import bisect
import itertools
import json
import math
import time

from tests.lab import REAL_CONTROLLER

_FILE = "etc/nginx/posts.jsonl"
_RECORDER = """
log_by_lua_block {
    if ngx.var.request_method == "POST" and ngx.var.uri == "/configuration/backends" then
        local file = assert(io.open("%s", "a"))
        file:setvbuf("no")
        file:write("[" .. ngx.req.start_time() .. "," .. ngx.var.request_body .. "]\\n")
        file:close()
    end
}
"""


def _routes(backends):
    """The addresses that a request for each backend can go to."""
    listed = {b["name"]: {each["address"] for each in b.get("endpoints", ())} for b in backends}
    weighted = {b["name"] for b in backends if b.get("trafficShapingPolicy", {}).get("weight")}
    return {
        each["name"]: listed[each["name"]].union(
            *(listed[name] for name in weighted.intersection(each.get("alternativeBackends", ())))
        )
        for each in backends
    }


class Posts:
    """One controller's posts over time."""

    def __init__(self):
        self.times, self._routes = [-math.inf], [{}]

    def add(self, backends, at):
        self._routes.append(_routes(backends))
        self.times.append(at)

    def listed(self, backend, start, end):
        """Where the posts that were the latest at some time in this span send its requests."""
        posts = self._routes[bisect.bisect(self.times, start) - 1 : bisect.bisect(self.times, end)]
        return set().union(*(post.get(backend, ()) for post in posts))

    def story(self, backend):
        """Each post that changes where its requests go."""
        lists = [sorted(post.get(backend, ())) for post in self._routes]
        for at, (old, new) in zip(self.times[1:], itertools.pairwise(lists), strict=True):
            if old != new:
                yield at, f".. its controller lists {new} for {backend}"


class Recorder:
    def __init__(self, ingress):
        """Make it before nginx starts."""
        self._file = ingress.directory / _FILE
        ingress.lab_snippet += _RECORDER % (f"/{_FILE}" if REAL_CONTROLLER else self._file)

    def seconds_since_last(self):
        return time.time() - self._file.stat().st_mtime

    def take(self):
        """The posts since the last call."""
        posts, offset = Posts(), time.monotonic() - time.time()
        for line in self._file.rename(self._file.with_suffix(".taken")).read_text().splitlines():
            at, backends = json.loads(line)
            posts.add(backends, at + offset)
        return posts
