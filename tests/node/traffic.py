"""Requests to the application, through an ingress pod or its Service."""

import collections
import itertools
import threading
import time

from tests.lab import UPSTREAM, web
from tests.node.node import wait

HOST = "web.shop.test"
TCP_PORT = 9000
PORTS = (80, TCP_PORT) if UPSTREAM else (80,)  # Debian's nginx has no Lua for streams

_PAUSE_SECONDS = 0.1
_MOST_REQUESTS = 24_000
_MOST_SECONDS = 2400


def ask(address, port):
    """Who answers on a new connection, with no second try: a pod's name, or `failed: ...`."""
    try:
        response = web.request(port, "/", headers={"Host": HOST}, host=address)
    except ConnectionError as error:
        return f"failed: {error}"
    return response.text if response.status == 200 else f"failed: {response.status}"


def colours(pods):
    """The colours of the application pods that answer through these ingress pods, on each port."""
    answers = {ask(pod.address, port) for pod in pods for port in PORTS for _ in range(4)}
    return {answer.partition("-")[0] for answer in answers}


class Traffic:
    """Steady requests to each port in turn, from before a block until after it."""

    def __init__(self, address):
        self._address = address
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self.answers = []  # (the time of day, the port, who answered)

    def __enter__(self):
        self._thread.start()
        self.await_round()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()
        print("answers:", dict(collections.Counter(each[1:] for each in self.answers)))

    def _run(self):
        deadline = time.monotonic() + _MOST_SECONDS
        for port in itertools.islice(itertools.cycle(PORTS), _MOST_REQUESTS):
            if self._stopped.wait(_PAUSE_SECONDS) or time.monotonic() > deadline:
                return
            self.answers.append((time.strftime("%T"), port, ask(self._address, port)))

    def await_round(self):
        goal = len(self.answers) + 10 * len(PORTS)
        wait(lambda: len(self.answers) >= goal or not self._thread.is_alive())
        assert self._thread.is_alive(), "the traffic has reached its bound"

    def failures(self):
        self.await_round()
        return [each for each in self.answers if each[2].startswith("failed")]
