"""The route /wait."""

import asyncio
import ipaddress
import time
from collections.abc import Iterator

from aiohttp import web

from endpointsync.compute import peers
from endpointsync.runtime.sidecar import Sidecar
from endpointsync.status.answers import as_json, plane_of, unknown

_LONGEST_WAIT, _MOST_WAITERS, _WAIT_STEP = 600, 256, 0.025


def _addresses(listed: list[str]) -> Iterator[str]:
    return (peers.address_of(peer).lower() for peer in listed)


class Waits:
    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._waiters = 0

    async def handle(self, request: web.Request) -> web.Response:
        query, name = request.query, request.query.get("backend", "")
        try:
            address = str(ipaddress.ip_address(query.get("address", "").strip("[] ")))
            wanted = {"in": True, "out": False}[query.get("state", "").lower()]
            seconds = float(query.get("timeout", "30"))
            if not 0 <= seconds <= _LONGEST_WAIT:
                raise ValueError(seconds)
        except (ValueError, KeyError):
            usage = f"address must be an IP address, state in or out, timeout 0 to {_LONGEST_WAIT}"
            return as_json({"error": usage}, 400)
        if self._waiters >= _MOST_WAITERS:
            return as_json({"error": f"{_MOST_WAITERS} callers are waiting already"}, 429)
        deadline = time.monotonic() + seconds
        self._waiters += 1
        try:
            while self._has(name, address) is not wanted:
                if time.monotonic() < deadline:
                    await asyncio.sleep(_WAIT_STEP)
                elif plane_of(self._sidecar, name):
                    still = "not in" if wanted else "not out of"
                    return as_json(
                        {"error": f"{address} is {still} {name} after {seconds:g} s"}, 504
                    )
                else:
                    return unknown(self._sidecar, name, request)
        finally:
            self._waiters -= 1
        return as_json({"backend": name, "address": address, "state": "in" if wanted else "out"})

    def _has(self, name: str, address: str) -> bool | None:
        """Whether nginx may pick this address, or None while that is not certain."""
        plane = plane_of(self._sidecar, name)
        if plane is None or not plane.is_certain(name):
            return None
        if (listed := plane.in_use(name)) is None:
            return None
        if address in _addresses(listed):
            return True
        return None if address in _addresses(plane.ejected_from(name)) else False  # it may be back
