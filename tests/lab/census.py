"""Counts the work and the memory of the sidecar's process. Unlike times, counts ignore the load."""

import json
import signal

from tests.lab.process import send, until

# One signal starts counting the lines of our own code that run, and the other reports.
_PRELUDE = """
import gc, json, os, signal, sys
lines = 0
def count(frame, event, argument):
    global lines
    lines += 1
    return count
def enter(frame, event, argument):
    package, _, module = frame.f_globals.get("__name__", "").partition(".")
    return count if package == "endpointsync" and not module.startswith("api.") else None
def answer(number, frame):
    sys.settrace(enter if number == signal.SIGUSR1 else None)
    gc.collect()
    with open(%(file)r + ".new", "w") as draft:
        json.dump({"lines": lines, "blocks": sys.getallocatedblocks()}, draft)
    os.replace(%(file)r + ".new", %(file)r)
signal.signal(signal.SIGUSR1, answer)
signal.signal(signal.SIGUSR2, answer)
"""


class Census:
    def __init__(self, sidecar):
        """Call it before the sidecar starts."""
        self._sidecar, self._file = sidecar, sidecar.directory / "census.json"
        sidecar.prelude(_PRELUDE % {"file": str(self._file)})

    def _ask(self, number):
        self._file.unlink(missing_ok=True)
        send(self._sidecar.child, number)
        return json.loads(until(self._file.read_text))

    def lines_run(self, action):
        """How many lines of its own code the sidecar runs meanwhile, but for those of its API."""
        before = self._ask(signal.SIGUSR1)["lines"]
        action()
        return self._ask(signal.SIGUSR2)["lines"] - before

    def blocks(self):
        """How many blocks of memory Python has in use, which is about one for each object."""
        return self._ask(signal.SIGUSR2)["blocks"]
