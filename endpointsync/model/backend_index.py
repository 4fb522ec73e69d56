"""Finds backends by what they contain, so that an event need not look at all of them.

Every index here follows from the present state of each backend. `BackendIndex.update` derives all
of them again for one backend, and nothing else writes to them. So they are right as long as it is
called after each change of a backend.

A *peer* is a pod's "address:port". An *entry* is the sidecar's list of pods for one backend.
"""

import bisect
from collections.abc import Iterable, Iterator

from endpointsync.model import peers
from endpointsync.model.backend import Backend, Synced


class NamesByKey:
    """Finds the names of the backends that have a key, such as a peer, among their keys."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[str, ...]] = {}  # by the key's hash, which takes less memory
        self._keys: dict[str, str] = {}  # by backend

    def __len__(self) -> int:
        return len(self._keys)

    def of(self, key: str) -> tuple[str, ...]:
        return self._names.get(hash(key), ())

    def put(self, name: str, keys: str) -> None:
        """Replaces a backend's keys, which have spaces between them. "" removes the backend."""
        before = self._keys.get(name, "")
        if keys == before:
            return
        if keys:
            self._keys[name] = keys
        else:
            del self._keys[name]
        old, new = (set(each.split()) for each in peers.without_common_ends(before, keys))
        for key in map(hash, old - new):
            if others := tuple(each for each in self._names.pop(key) if each != name):
                self._names[key] = others
        own = (name,)
        for key in map(hash, new - old):
            self._names[key] = self._names.get(key, ()) + own


class BackendIndex:
    def __init__(self) -> None:
        self.names: list[str] = []  # of all backends, sorted
        self.removed: dict[str, Backend] = {}  # those that the controller has dropped
        # Those that the controller has, but with another list than ours.
        self.differing: dict[str, Backend] = {}
        self.by_service = NamesByKey()
        self.by_canary = NamesByKey()  # the primary backends from which a canary takes requests
        self.by_removed_address = NamesByKey()  # by the pods that have left a backend's entry
        # By the peers in their entries. This takes much memory and only the ejection of dead pods
        # needs it, so it is None while that is off.
        self.by_peer: NamesByKey | None = None

    def add(self, name: str) -> None:
        bisect.insort(self.names, name)

    def update(self, backend: Backend) -> None:
        name, state = backend.controller_backend.name, backend.state
        is_removed = backend.removed_at is not None
        _keep(self.removed, name, backend if is_removed else None)
        _keep(self.differing, name, backend if backend.differing and not is_removed else None)
        self.by_service.put(name, backend.service)
        self.by_canary.put(name, " ".join(backend.controller_backend.canaries))
        removed_pods = state.pods.removed if isinstance(state, Synced) else ()
        addresses = dict.fromkeys(map(peers.address_of, removed_pods))
        self.by_removed_address.put(name, " ".join(addresses))
        if self.by_peer is not None:
            self.by_peer.put(name, state.entry.peers if isinstance(state, Synced) else "")

    def remove(self, name: str) -> None:
        """Forgets a backend that the controller has dropped."""
        del self.names[bisect.bisect_left(self.names, name)], self.removed[name]
        for index in (self.by_service, self.by_canary, self.by_removed_address, self.by_peer):
            if index is not None:
                index.put(name, "")

    def switch_by_peer(self, is_on: bool, backends: Iterable[Backend]) -> None:
        if is_on != (self.by_peer is not None):
            self.by_peer = NamesByKey() if is_on else None
            for backend in backends if is_on else ():
                self.update(backend)

    def with_peer(self, peer: str) -> tuple[str, ...]:
        return self.by_peer.of(peer) if self.by_peer else ()

    def starting_with(self, prefix: str) -> Iterator[str]:
        at = bisect.bisect_left(self.names, prefix)
        while at < len(self.names) and self.names[at].startswith(prefix):
            yield self.names[at]
            at += 1


def _keep(backends: dict[str, Backend], name: str, backend: Backend | None) -> None:
    if backend:
        backends[name] = backend
    else:
        backends.pop(name, None)
