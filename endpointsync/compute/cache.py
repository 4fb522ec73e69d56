"""What we know of the cluster: every Service and slice, and the slices of each Service."""

from collections.abc import Iterator

from endpointsync.compute.objects import Kind, Object, Service, Slice


class Store:
    """The cache of the cluster's objects. The watchers write it, and the snapshots read it."""

    def __init__(self) -> None:
        self.objects: dict[Kind, dict[str, Object]] = {kind: {} for kind in Kind}
        self.problems: dict[tuple[Kind, str], str] = {}
        self._slices: dict[str, dict[str, Slice]] = {}

    def put(self, kind: Kind, key: str, new: Object | None) -> set[str]:
        """Stores an object, or deletes it, and returns the Services that this touches."""
        old = self.objects[kind].pop(key, None)
        self.problems.pop((kind, key), None)
        if isinstance(old, Slice):
            del self._slices[old.service][key]
            if not self._slices[old.service]:
                del self._slices[old.service]
        if new:
            self.objects[kind][key] = new
            if new.problem:
                self.problems[kind, key] = new.problem
        if isinstance(new, Slice):
            self._slices.setdefault(new.service, {})[key] = new
        return {each.service for each in (old, new) if each and each.service}

    def service(self, key: str) -> Service | None:
        found = self.objects[Kind.SERVICE].get(key)
        return found if isinstance(found, Service) else None

    def slices(self, service: str) -> list[Slice]:
        """The slices with this Service's label, by name, so that all replicas agree on order."""
        return [each for _, each in sorted(self._slices.get(service, {}).items())]

    def candidates(self, name: str) -> Iterator[Service]:
        """Every Service that "<namespace>-<service>-<port>" could stand for."""
        parts = name.split("-")
        for first in range(1, len(parts) - 1):
            namespace = "-".join(parts[:first])
            for last in range(first + 1, len(parts)):
                if service := self.service(f"{namespace}/{'-'.join(parts[first:last])}"):
                    yield service
