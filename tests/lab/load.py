"""Steady traffic from a background thread, bounded in count and time."""

import itertools
import threading
import time
from typing import NamedTuple

from tests.lab import web
from tests.lab.process import until


class Sample(NamedTuple):
    host: str
    began: float
    ended: float
    outcome: str | int  # a pod's address, a status, or 0 if the connection failed
    worker: int


class Load:
    """As a context, it has a sample of each host from before the block and from after it."""

    def __init__(self, port, hosts, pause=0.002, seconds=150, most=2_000_000, reconnect=20):
        self.samples, self._hosts = [], set(hosts)
        self._stopped = threading.Event()
        arguments = (port, hosts, pause, time.monotonic() + seconds, most, reconnect)
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._await_round()
        return self

    def __exit__(self, failure=None, *_):
        try:
            if not failure:
                self._await_round()
        finally:
            self._stopped.set()
            self._thread.join()

    def _await_round(self):
        goal = len(self.samples) + len(self._hosts) + 1  # one request may be under way
        until(lambda: len(self.samples) >= goal or not self._thread.is_alive(), 120, 0.002)

    def outcomes(self, host=None, since=0):
        return {s.outcome for s in self.samples if host in (None, s.host) and s.began > since}

    def _run(self, port, hosts, pause, deadline, most, reconnect):
        connection = web.connect(port)
        for number, host in zip(range(most), itertools.cycle(hosts), strict=False):
            if self._stopped.wait(pause) or time.monotonic() > deadline:
                break
            if number % reconnect == 0:
                connection.close()  # the next connection may reach another worker
            began, outcome, worker = time.monotonic(), 0, 0
            # A reload closes connections that have not sent a request yet, so clients try again.
            for _ in range(2):
                try:
                    response = web.exchange(connection, "/", headers={"Host": host})
                    outcome, worker = response.outcome, int(response.headers["X-Worker"])
                    break
                except ConnectionError:
                    pass
            self.samples.append(Sample(host, began, time.monotonic(), outcome, worker))
        connection.close()
