"""What each controller has posted. nginx records that, since a post can last only a moment."""

import bisect
import itertools
import json
import math
import threading
import time

from tests.lab import REAL_CONTROLLER

_FILE = "etc/nginx/posts.jsonl"
_RECORDER = """
add_header X-Canary $proxy_alternative_upstream_name always;
log_by_lua_block {
    if ngx.var.request_method == "POST" and ngx.var.uri == "/configuration/backends" then
        local file = assert(io.open("%s", "a"))
        file:setvbuf("no")
        file:write("[" .. ngx.req.start_time() .. "," .. ngx.var.request_body .. "]\\n")
        file:close()
    end
}
"""


class Post:
    def __init__(self, backends):
        self.pods = {b["name"]: {e["address"] for e in b.get("endpoints", ())} for b in backends}
        self.ports = {b["name"]: {e["port"] for e in b.get("endpoints", ())} for b in backends}
        weighted = {b["name"] for b in backends if b.get("trafficShapingPolicy", {}).get("weight")}
        self.canaries = {  # of each backend, those that have a weight
            each["name"]: found
            for each in backends
            if (found := weighted.intersection(each.get("alternativeBackends", ())))
        }

    def route(self, backend):
        """The addresses that a request for this backend can go to."""
        names = (backend, *self.canaries.get(backend, ()))
        return set().union(*(self.pods.get(name, ()) for name in names))


class Posts:
    """One controller's posts over time. A post that repeats the last is no new sync's."""

    def __init__(self):
        self.times, self._posts = [-math.inf], [Post([])]

    def add(self, backends, at):
        if vars(post := Post(backends)) != vars(self._posts[-1]):
            self._posts.append(post)
            self.times.append(at)

    def since(self, start):
        """A copy without the posts that had been replaced by then."""
        copy, first = Posts(), max(1, bisect.bisect(self.times, start) - 1)
        copy.times += self.times[first:]
        copy._posts += self._posts[first : first + len(copy.times) - 1]
        return copy

    def during(self, start, end):
        """The posts that were the latest at some time in this span, in their order."""
        return self._posts[bisect.bisect(self.times, start) - 1 : bisect.bisect(self.times, end)]

    def listed(self, backend, start, end):
        """Where the posts of this span send the requests for a backend."""
        return set().union(*(post.route(backend) for post in self.during(start, end)))

    def ports(self, backend, start, end):
        """The ports that the posts of this span have for a backend's pods."""
        return set().union(*(post.ports.get(backend, ()) for post in self.during(start, end)))

    def explanation(self, backend):
        """Each post that changes where its requests go."""
        lists = [sorted(post.route(backend)) for post in self._posts]
        for at, (old, new) in zip(self.times[1:], itertools.pairwise(lists), strict=True):
            if old != new:
                yield at, f".. its controller lists {new} for {backend}"


class Recorder:
    def __init__(self, ingress):
        """Make it before nginx starts."""
        self._file, self._read = ingress.directory / _FILE, 0
        self._posts, self._reading = Posts(), threading.Lock()
        ingress.lab_snippet += _RECORDER % (f"/{_FILE}" if REAL_CONTROLLER else self._file)

    def seconds_since_last(self):
        return time.time() - self._file.stat().st_mtime

    def has_unposted_config(self):
        """Whether a sync has written nginx.conf, and has not posted yet."""
        return self._file.with_name("nginx.conf").stat().st_mtime > self._file.stat().st_mtime

    def posts(self, start):
        """Those from this time until now."""
        with self._reading, self._file.open("rb") as file:
            file.seek(self._read)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                at, backends = json.loads(line)
                self._posts.add(backends, at + time.monotonic() - time.time())
                self._read += len(line)
            return self._posts.since(start)
