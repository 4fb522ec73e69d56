"""Slows a controller's syncs down, or holds one at a gate until a test lets it go.

Both controllers start nginx through the script `paced-nginx`, which reads the files written here.
"""

import os
import shutil
import uuid
from pathlib import Path

from tests.lab.process import until


def _write(file, text):
    """The script must never read half a file."""
    draft = file.with_name(f"{file.name}.new")
    draft.write_text(text)
    draft.replace(file)


class Gate:
    """A point in each sync that reloads nginx. While the gate is closed, a sync waits there."""

    def __init__(self, directory, name):
        self._arrivals, self._file = directory / f"{name}.arrivals", directory / f"{name}.gate"
        self._arrivals.touch()
        self.open()

    @property
    def arrivals(self):
        """How many syncs have come this far."""
        return self._arrivals.stat().st_size

    @property
    def is_closed(self):
        return self._last_to_pass is not None

    @property
    def holds_a_sync(self):
        return self.is_closed and self.arrivals > self._last_to_pass

    def open(self):
        self._last_to_pass = None
        _write(self._file, "")

    def hold_next(self):
        """Lets the sync that waits here go on, if there is one, and stops the next."""
        self._last_to_pass = self.arrivals
        _write(self._file, f"{self._last_to_pass}\n")

    def await_sync(self):
        until(lambda: self.holds_a_sync, 60)


class ParseGate:
    """Holds the master when it has read nginx.conf, but has neither run Lua nor started workers.

    At that point nginx opens its log files, and opening a named pipe blocks until someone reads it.
    """

    def __init__(self, log, master):
        self._log, self._master, self._pipe = log, master, None

    def hold_next(self):
        """Lets the load that waits here go on, and stops the next.

        `nginx -t` opens the log too, so no config test may run until `await_master` has returned.
        """
        pipe = self._log.with_name(uuid.uuid4().hex)
        os.mkfifo(pipe)
        self._log.unlink()
        self._log.hardlink_to(pipe)
        self.open()
        self._pipe = pipe

    def await_master(self):
        blocked_in = Path(f"/proc/{self._master()}/wchan")
        until(lambda: blocked_in.read_text() in ("wait_for_partner", "fifo_open", "pipe_wait"))
        self._log.unlink()
        self._log.touch()

    def open(self):
        if self._pipe:
            os.close(os.open(self._pipe, os.O_RDONLY | os.O_NONBLOCK))
        self._pipe = None


class Pace:
    def __init__(self, directory, nginx):
        directory.mkdir()
        self.directory, self.script = directory, directory / "nginx"
        shutil.copy(Path(__file__).with_name("paced-nginx"), self.script)
        _write(directory / "program", f"{nginx}\n")
        # Here a sync has read the cluster and is inside `nginx -t`, so it has written nothing.
        self.test = Gate(directory, "test")
        # Here it has written nginx.conf and signalled the master, but has not posted.
        self.post = Gate(directory, "post")
        self.slow(0)

    def slow(self, *seconds):
        """The next config tests take these times in turn, over and over."""
        self.longest = max(seconds)
        turned = [seconds[(n - self.test.arrivals) % len(seconds)] for n in range(len(seconds))]
        _write(self.directory / "seconds", " ".join(f"{each:.3f}" for each in turned) + "\n")

    def forget_held_syncs(self):
        """Call it when the controller has been killed, and with it the sync that waited."""
        for gate in (self.test, self.post):
            if gate.is_closed:
                gate.hold_next()
