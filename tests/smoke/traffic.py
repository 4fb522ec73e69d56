"""Requests to the application."""

import collections
import contextlib
import itertools
import re
import subprocess
import threading
import time

from tests.lab import web
from tests.smoke import wait
from tests.smoke.app import HOST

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


class Traffic:
    """Steady requests to each port in turn, from before a block until after it."""

    def __init__(self, address, ports):
        self._address, self._ports = address, ports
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
        for port in itertools.islice(itertools.cycle(self._ports), _MOST_REQUESTS):
            if self._stopped.wait(_PAUSE_SECONDS) or time.monotonic() > deadline:
                return
            self.answers.append((time.strftime("%T"), port, ask(self._address, port)))

    def await_round(self):
        goal = len(self.answers) + 10 * len(self._ports)
        wait(lambda: len(self.answers) >= goal or not self._thread.is_alive())
        assert self._thread.is_alive(), "the traffic has reached its bound"

    def failures(self):
        self.await_round()
        return [each for each in self.answers if each[2].startswith("failed")]


@contextlib.contextmanager
def port_forward(terminal, pod):
    """Gives a local address and port that lead to the pod's port 80, from outside any cluster."""
    log, address = terminal.home / "port-forward.log", "127.0.0.1"
    command = [
        "kubectl",
        "-n",
        pod.namespace,
        "port-forward",
        "--address",
        address,
        pod.name,
        ":80",
    ]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=terminal.environment, stdout=output)

    def local_port():
        assert process.poll() is None, "kubectl port-forward has exited"
        return re.search(r"Forwarding from \S+:(\d+) ", log.read_text())

    try:
        yield address, int(wait(local_port)[1])
    finally:
        process.terminate()
        process.wait()
