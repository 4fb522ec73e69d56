"""Makes GET requests to the Kubernetes API server: for one object, or for a list in pages.

Every failure is raised as an ApiError whose message names the action and the cause. A *pool* is a
named HTTP session, with its own connections. Each job, such as listing Services, has its own, so
that one job can drop its connections without disturbing the others.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import orjson

from endpointsync.cluster import credentials
from endpointsync.cluster.events import MAX_EVENT_BYTES, salvage_page
from endpointsync.model.objects import Kind, version_number
from endpointsync.support.timing import Alarm

_REQUEST_SECONDS = 30
_CONNECT_SECONDS = 5
_LONGEST_RETRY_AFTER = 60
# While a page of a list is decoded, no watch event is handled, and the decoding takes several times
# the page's size in memory. So a page should have about _PAGE_BYTES. But the API's `limit` counts
# objects, not bytes. A page over _MOST_PAGE_BYTES is therefore dropped without being decoded, and
# asked for again with a lower limit.
_PAGE_BYTES = 256 * 1024
_MOST_PAGE_BYTES = 6 * _PAGE_BYTES
_FIRST_PAGE, _LARGEST_PAGE = 50, 500
_METADATA = "application/json;as=PartialObjectMetadata%s;g=meta.k8s.io;v=v1"
# These pools only compare resourceVersions with the cache, so they ask for metadata alone.
_METADATA_POOLS = ("verify", "audit")
_PAGE_FACTOR = 8  # the most by which one page's limit differs from the last


class ApiError(Exception):
    """A request has failed. `status` is the HTTP status, or 0 if there is none to go by.
    `retry_after` is how many seconds the server has asked us to wait."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class Scope(NamedTuple):
    """The objects that one watch is about."""

    kind: Kind
    namespace: str | None  # None means all namespaces.
    name: str = ""  # An empty name means all objects.

    @property
    def selectors(self) -> dict[str, str]:
        # Helm keeps a Secret for each revision of each release, and we need none of those.
        if self.kind is Kind.SECRET:
            return {"fieldSelector": "type!=helm.sh/release.v1"}
        return {"fieldSelector": f"metadata.name={self.name}"} if self.name else {}


def collection(kind: Kind, namespace: str | None) -> str:
    scope = f"/namespaces/{namespace}" if namespace and kind is not Kind.CLASS else ""
    return f"{kind.group}{scope}/{kind.plural}"


def accept_header(path: str, query: Mapping[str, str]) -> dict[str, str]:
    """Returns the header that asks for only the metadata of Secrets, so that the sidecar never
    receives their data. Other kinds need no header."""
    if not path.endswith(f"/{Kind.SECRET.plural}"):
        return {}
    return {"Accept": _METADATA % ("" if "watch" in query else "List")}


def new_session(connector: aiohttp.TCPConnector | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        headers={"User-Agent": "endpointsync", "Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_SECONDS),
    )


def retry_after(headers: Mapping[str, str]) -> float:
    wait = headers.get("Retry-After", "")
    return min(int(wait), _LONGEST_RETRY_AFTER) if wait.isdecimal() else 0


async def refusal(response: aiohttp.ClientResponse, action: str) -> ApiError:
    """Builds the error for a response other than 200, with the server's own message."""
    body = await response.content.read(4096)
    try:
        detail = str(orjson.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        detail = body[:200].decode(errors="replace")
    cause = "no permission to" if response.status == 403 else "cannot"
    message = f"{cause} {action}: HTTP {response.status}: {detail}"
    return ApiError(message, response.status, retry_after(response.headers))


async def _read_just_past(most: int, response: aiohttp.ClientResponse) -> bytearray:
    """Returns the whole body, or stops reading as soon as it has more than `most` bytes."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > most:
            break
    return body


def _document(action: str, body: bytearray) -> dict[str, Any]:
    try:
        document = orjson.loads(body)
    except ValueError:
        document = None
    if not isinstance(document, dict) or not isinstance(document.get("metadata"), dict):
        raise ApiError(f"cannot {action}: the answer is not a Kubernetes object")
    return document


class Api:
    """Holds the connections to the API server, and the credentials for them.

    A pool's connections are kept alive until a request on that pool fails, and are then closed.
    Behind a load balancer, the pool would otherwise stay on a broken API server for good.
    """

    def __init__(self) -> None:
        # The directories with the credentials' files. The caller watches them, and calls
        # `forget_credentials` when a file changes.
        self.directories: frozenset[Path] = frozenset()
        self.directories_changed = Alarm()
        self._credentials: credentials.Credentials | None = None
        # Whether `forget_credentials` was called since the last load began.
        self._forgotten = False
        self._loading = asyncio.Lock()
        self._pools: dict[str, aiohttp.ClientSession] = {}

    async def close(self) -> None:
        while self._pools:
            await self._pools.popitem()[1].close()

    async def disconnect(self, pool: str) -> None:
        if session := self._pools.pop(pool, None):
            await session.close()

    def forget_credentials(self) -> None:
        """Makes the next request load the credentials again."""
        self._forgotten = True

    async def _access(self) -> credentials.Credentials:
        async with self._loading:
            known = None if self._forgotten else self._credentials
            if known is None or time.monotonic() > known.good_until:
                self._credentials, self._forgotten = None, False
                try:
                    self._credentials = known = await asyncio.to_thread(credentials.load)
                except Exception as error:  # the loaders raise whatever their inputs provoke
                    raise ApiError(f"cannot load credentials: {error}") from error
                if known.directories != self.directories:
                    self.directories = known.directories
                    self.directories_changed.set()
            return known

    async def addressing(self) -> tuple[str, dict[str, Any]]:
        """Returns the server's URL, and the aiohttp options that every request to it needs."""
        access = await self._access()
        return access.server, {
            "headers": {"Authorization": access.authorization} if access.authorization else {},
            "ssl": access.tls,
            "server_hostname": access.server_name,
            "proxy": access.proxy,
        }

    @contextmanager
    def failures(self, action: str) -> Iterator[None]:
        """Turns each time-out or network error in the block into an ApiError.

        `action` is the verb and resource as RBAC names them, such as "list services". After a 401
        or a TLS error the credentials are loaded again, because they may have been rotated.
        """
        try:
            yield
        except ApiError as error:
            if error.status == 401:
                self.forget_credentials()
            raise
        except TimeoutError as error:
            raise ApiError(f"cannot {action}: the API server has gone silent") from error
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, aiohttp.ClientSSLError):
                self.forget_credentials()
            # A proxy's refusal quotes its URL, which may hold a password.
            detail = error.message if isinstance(error, aiohttp.ClientResponseError) else error
            raise ApiError(f"cannot {action}: {type(error).__name__}: {detail}") from error

    @asynccontextmanager
    async def open(
        self, action: str, path: str, query: Mapping[str, str], seconds: float, pool: str = ""
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a GET and yields the response if it is a 200. The time limit, `seconds`, includes
        the caller's reading of the body."""
        server, options = await self.addressing()
        options["headers"] |= accept_header(path, query)
        if pool not in self._pools:
            self._pools[pool] = new_session()
            if pool in _METADATA_POOLS:
                self._pools[pool].headers["Accept"] = f"{_METADATA % 'List'},application/json"
        request = self._pools[pool].get(
            server + path, params=query, allow_redirects=False, **options
        )
        try:
            with self.failures(action):
                async with asyncio.timeout(seconds), request as response:
                    if response.status != 200:
                        raise await refusal(response, action)
                    yield response
        except ApiError:
            await self.disconnect(pool)
            raise

    async def get(
        self,
        action: str,
        path: str,
        query: Mapping[str, str] | None = None,
        seconds: float = _REQUEST_SECONDS,
        pool: str = "",
    ) -> tuple[dict[str, Any], int]:
        """Returns an object and its size in bytes."""
        async with self.open(action, path, query or {}, seconds, pool) as response:
            body = await _read_just_past(MAX_EVENT_BYTES, response)
        return _document(action, body), len(body)

    async def pages(
        self, kind: Kind, namespace: str | None, *, pool: str, **selectors: str
    ) -> AsyncIterator[tuple[list[Any], str]]:
        """Makes a consistent list. Yields the objects of each page, with the list's
        resourceVersion. Each page's `limit` is adapted to the size of the objects in the last."""
        action, path = f"list {kind.plural}", collection(kind, namespace)
        limit, token = _FIRST_PAGE, ""
        while True:
            query = {**selectors, "limit": str(limit), "continue": token}
            most = _MOST_PAGE_BYTES if limit > 1 else MAX_EVENT_BYTES
            async with self.open(action, path, query, _REQUEST_SECONDS, pool) as response:
                body = await _read_just_past(most, response)
            if len(body) > most and limit > 1:
                limit = max(1, limit // _PAGE_FACTOR)
                continue
            page = salvage_page(body) if len(body) > most else _document(action, body)
            if page is None:
                raise ApiError(f"cannot {action}: a page of one object is over {most} bytes")
            items = page.get("items") or []
            resource_version = page["metadata"].get("resourceVersion")
            if not (isinstance(items, list) and version_number(resource_version)):
                raise ApiError(f"cannot {action}: the answer is not a list")
            yield items, resource_version
            token = str(page["metadata"].get("continue") or "")
            if not token:
                return
            fitting = max(len(items), 1) * _PAGE_BYTES // len(body)
            limit = max(1, min(fitting, limit * _PAGE_FACTOR, _LARGEST_PAGE))
