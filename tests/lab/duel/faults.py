"""What goes wrong with our sidecars, and what their operator does to them. Each is a context."""

import contextlib

from tests.lab.duel.stage import NAMESPACE
from tests.lab.ingress import NAMESPACE as CONTROLLERS_NAMESPACE
from tests.lab.sidecar import USER


def _refused(arena):
    return arena.relay.outage()


def _silent(arena):
    return arena.relay.silence()


@contextlib.contextmanager
def _throttled(arena):
    with arena.lab.cluster.throttled(USER):
        with arena.relay.outage():
            pass  # an established watch would go on
        yield


@contextlib.contextmanager
def _silent_watches(arena):
    arena.relay.silence_open_connections()
    yield


@contextlib.contextmanager
def _slow(arena):
    arena.relay.lag = 7
    yield
    arena.relay.lag = 0


@contextlib.contextmanager
def _restart(arena):
    for sidecar in arena.sidecars.values():
        sidecar.stop()
        sidecar.launch()
    yield


@contextlib.contextmanager
def _lapse(arena):
    with contextlib.ExitStack() as stack:
        for sidecar in arena.sidecars.values():
            stack.enter_context(sidecar.process.frozen())
        yield


@contextlib.contextmanager
def _pause(arena):
    for command in ("pause", "resume"):
        for sidecar in arena.sidecars.values():
            result = sidecar.command(command)
            assert result.returncode == 0, result.stderr
        if command == "pause":
            yield


@contextlib.contextmanager
def _live(arena, **settings):
    arena.set_live(settings)
    yield
    arena.set_live({})


# By name: the context, and how many seconds it lasts.
SIDECAR_FAULTS = {
    "refused": (_refused, 18),
    "silent": (_silent, 18),
    "throttled": (_throttled, 18),
    "silent watches": (_silent_watches, 18),
    "slow": (_slow, 18),
    "restart": (_restart, 0),
    "lapse": (_lapse, 12),
}
OPERATIONS = {
    "pause": (_pause, 5),
    "shadow": (lambda arena: _live(arena, mode="shadow"), 5),
    "deny list": (lambda a: _live(a, deny_namespaces=f"{NAMESPACE},{CONTROLLERS_NAMESPACE}"), 5),
    "allow list": (lambda arena: _live(arena, allow_namespaces="elsewhere"), 5),
}
