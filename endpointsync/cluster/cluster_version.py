"""Reads the cluster's present resourceVersion, with the smallest consistent read that gives it."""

import asyncio
import time
from typing import NamedTuple

from endpointsync.cluster.api import Api, ApiError, Scope, collection
from endpointsync.model.objects import version_number

# Selecting by name makes the API server read one key in etcd. The object need not exist.
_SELECTOR = {"fieldSelector": "metadata.name=endpointsync-probe"}
# How long to wait before reading again a resourceVersion that seems to have gone back. For an empty
# list, kine (the etcd substitute of k3s) gives a version that is up to a second old.
_OLDEST_VERSION_SECONDS = 2


class ClusterVersion(NamedTuple):
    """Every change from before `asked_at` has this resourceVersion or a lower one."""

    resource_version: int
    asked_at: float  # on the monotonic clock


async def read(api: Api, scope: Scope, seen: int, seconds: float) -> ClusterVersion:
    """Raises ApiError if a request fails or takes longer than `seconds`.

    `seen` is a resourceVersion that the cluster has had. A lower one is returned only if a second
    read gives a lower one too, which means that the cluster has really gone back.
    """
    found = await _read_once(api, scope, seconds)
    if found.resource_version < seen:
        await asyncio.sleep(_OLDEST_VERSION_SECONDS)
        found = await _read_once(api, scope, seconds)
    return found


async def _read_once(api: Api, scope: Scope, seconds: float) -> ClusterVersion:
    asked_at, plural = time.monotonic(), scope.kind.plural
    path = collection(scope.kind, scope.namespace or "default")
    answer, _ = await api.get(
        f"list {plural}", path, _SELECTOR, seconds=seconds, pool=f"checking {plural}"
    )
    if version := version_number(answer["metadata"].get("resourceVersion")):
        return ClusterVersion(version, asked_at)
    raise ApiError(f"cannot list {plural}: the answer is not a list")
