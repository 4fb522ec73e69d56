"""Requests that stay open while a test goes on, as slow answers and long polls do."""

import collections
import contextlib

from tests.lab import web
from tests.lab.process import until


class Waiting(contextlib.ExitStack):
    """The `slow` pods answer only in `outcomes`. At the end, all clients that still wait leave."""

    def __init__(self, lab, ingress, app, pods, slow=()):
        super().__init__()
        self._server, self._port, self._host = lab.pods, ingress.port, app.host
        self._pods, self._slow, self._connections = [*pods, *slow], slow, []
        self._reached = lab.pods.count(*self._pods)
        for each in slow:
            lab.pods.hang(each)

    def send(self, count, target="/"):
        """Returns how many of these requests each pod has got. Their keys count from 0."""
        before = self._reached()
        for key in map(str, range(count)):
            connection = self.enter_context(contextlib.closing(web.connect(self._port)))
            headers = {"Host": self._host, "Key": key, "Cookie": f"INGRESSCOOKIE={key}"}
            connection.request("GET", target, headers=headers)
            self._connections.append(connection)
        until(lambda: sum(self._reached()) == sum(before) + count, step=0.005)
        counts = zip(self._pods, self._reached(), before, strict=True)
        return +collections.Counter({pod: now - then for pod, now, then in counts})

    def outcomes(self):
        """Lets the slow pods answer. Returns the pod or the status of each request, in order."""
        for each in self._slow:
            self._server.hang(each, hung=False)
        responses = [each.getresponse() for each in self._connections]
        self._connections = []
        return [each.headers.get("X-Pod") or each.status for each in responses]
