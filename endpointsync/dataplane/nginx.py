"""The control channel to our Lua module."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from endpointsync.compute.result import Entry
from endpointsync.config.local import Local
from endpointsync.support import loopback
from endpointsync.support.timing import paced

PROTOCOL = 2  # control.lua must agree
_ROUTES = "/configuration/endpointsync/"
# A worker can be busy with a large post from the controller for well over a second.
_SHORT, _LONG = 3, 30


class NginxError(Exception):
    """`cause` is one of unreachable, token, absent, protocol, passive, rejected and failed."""

    def __init__(self, cause: str, message: str, backend: str | None = None) -> None:
        super().__init__(message)
        self.cause, self.backend = cause, backend


@dataclass
class Reply:
    """nginx's state after a request. `accepted` is False for a 409."""

    accepted: bool
    instance: str
    writer: str
    epoch: int
    generation: int
    lease_ms: int
    catalog: str
    dict_bytes: int
    dict_free_bytes: int
    errors: int
    rescued: int
    workers: int
    attached_workers: int
    no_room: list[str]
    tallies: int = 0  # that the workers have left for us to collect


class Tally(NamedTuple):
    backend: str
    sent: int
    failed: int
    spared: float


def urls(settings: Local) -> dict[str, str]:
    """Where the control routes of each of nginx's subsystems are."""
    stream = {"stream": f"http://127.0.0.1:{settings.stream_port}"} if settings.stream_port else {}
    return {"http": settings.nginx_url, **stream}


def _refusal(url: str, status: int, body: bytearray) -> NginxError:
    try:
        answer = orjson.loads(body)
        protocol, detail = answer["protocol"], answer.get("error")
    except (ValueError, KeyError, TypeError):
        return NginxError("absent", f"the Lua module is not loaded at {url} (HTTP {status})")
    if protocol != PROTOCOL:
        message = f"the Lua module speaks protocol {protocol}, the sidecar {PROTOCOL}"
        return NginxError("protocol", message)
    cause = {400: "rejected", 401: "token"}.get(status, "failed")
    message = f"nginx answered {status}: {detail}"
    return NginxError("passive" if answer.get("passive") else cause, message, answer.get("backend"))


class Channel:
    """Requests to the control routes of one plane. Every failure leaves as an NginxError."""

    def __init__(self, url: str, lua_dir: Path) -> None:
        self.url, self._token_file = url, lua_dir / "token"
        host, _, port = url.removeprefix("http://").rpartition(":")
        self._address = host.strip("[]"), int(port)
        self._headers = b""

    def _credentials(self) -> bytes:
        try:
            token = self._token_file.read_bytes().strip()
        except OSError as error:
            raise NginxError("token", f"no token; has `install` run? {error}") from error
        return b"Authorization: Bearer %b\r\nEndpointsync-Protocol: %d\r\n" % (token, PROTOCOL)

    async def _request(
        self, route: str, message: object = None, seconds: float = _SHORT
    ) -> tuple[int, bytearray]:
        self._headers = self._headers or self._credentials()
        method, content = ("GET", b"") if message is None else ("POST", orjson.dumps(message))
        start = f"{method} {_ROUTES}{route} HTTP/1.0\r\nContent-Length: {len(content)}\r\n"
        request = b"%b%b\r\n%b" % (start.encode(), self._headers, content)
        try:
            status, body = await loopback.exchange(*self._address, request, seconds)
        except OSError as error:
            detail = str(error) or "no answer in time"
            raise NginxError(
                "unreachable", f"cannot reach nginx at {self.url}: {detail}"
            ) from error
        if status not in (200, 409):
            self._headers = b""
            raise _refusal(self.url, status, body)
        return status, body

    async def call(self, route: str, message: object = None) -> Reply:
        """For the routes that answer with the state: state, claim, push and release."""
        status, body = await self._request(route, message)
        try:
            answer: dict[str, Any] = orjson.loads(body)
            if answer["protocol"] == PROTOCOL:
                answer = {"accepted": status == 200, "no_room": [], "tallies": 0, **answer}
                return Reply(**{name: answer[name] for name in Reply.__dataclass_fields__})
        except (ValueError, KeyError, TypeError):
            pass
        raise _refusal(self.url, status, body)

    async def catalog(self) -> str:
        """The controller's last post, or "" before its first."""
        _, body = await self._request("catalog", seconds=_LONG)
        return body.decode(errors="replace")

    async def entries(self) -> dict[str, Entry | None]:
        """All that our dict has. None stands for an entry that is dead but takes up room."""
        _, body = await self._request("entries", seconds=_LONG)
        found: dict[str, Entry | None] = {}
        try:
            async for line in paced(body.splitlines()):
                name, raw = orjson.loads(line.decode(errors="replace"))
                found[name] = raw and Entry(**raw | {"identities": tuple(raw["identities"])})
        except (ValueError, KeyError, TypeError) as error:
            raise NginxError("failed", f"cannot read nginx's entries: {error!r}") from error
        return found

    async def tally(self, message: object) -> list[Tally]:
        """Tells which pods Kubernetes has removed, and collects what the workers have counted."""
        _, body = await self._request("tally", message)
        try:
            return [Tally(*row) for line in body.splitlines() for row in orjson.loads(line)]
        except (ValueError, TypeError) as error:
            raise NginxError("failed", f"cannot read nginx's tallies: {error!r}") from error
