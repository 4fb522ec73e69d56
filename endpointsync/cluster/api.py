"""Requests to the API server. Every failure leaves as an ApiError that names its cause."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import orjson

from endpointsync.cluster import credentials
from endpointsync.compute.objects import Kind
from endpointsync.support.timing import Alarm

_REQUEST_SECONDS = 30
_CONNECT_SECONDS = 5
_LONGEST_RETRY_AFTER = 60
# Decoding a page blocks the live path and takes several times the page's size in memory.
_PAGE_BYTES = 512 * 1024
_FIRST_PAGE, _LARGEST_PAGE = 50, 500


class ApiError(Exception):
    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


def collection(kind: Kind, namespace: str | None) -> str:
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{kind.group}{scope}/{kind.plural}"


async def _refusal(response: aiohttp.ClientResponse, action: str) -> ApiError:
    body = await response.content.read(4096)
    try:
        detail = str(orjson.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        detail = body[:200].decode(errors="replace")
    cause = "no permission to" if response.status == 403 else "cannot"
    wait = response.headers.get("Retry-After", "")
    return ApiError(
        f"{cause} {action}: HTTP {response.status}: {detail}",
        response.status,
        min(int(wait), _LONGEST_RETRY_AFTER) if wait.isdecimal() else 0,
    )


def _document(action: str, body: bytes) -> dict[str, Any]:
    try:
        document = orjson.loads(body)
    except ValueError:
        document = None
    if not isinstance(document, dict) or not isinstance(document.get("metadata"), dict):
        raise ApiError(f"cannot {action}: the answer is not a Kubernetes object")
    return document


class Api:
    """The connections to the API server, and the credentials for them."""

    def __init__(self) -> None:
        self.directories: frozenset[Path] = frozenset()
        self.directories_changed = Alarm()
        self._credentials: credentials.Credentials | None = None
        self._loading = asyncio.Lock()
        self._session = aiohttp.ClientSession(
            headers={"User-Agent": "endpointsync", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_SECONDS),
        )

    async def close(self) -> None:
        await self._session.close()

    def forget_credentials(self) -> None:
        self._credentials = None

    async def _access(self) -> credentials.Credentials:
        async with self._loading:
            if self._credentials is None or time.monotonic() > self._credentials.good_until:
                try:
                    self._credentials = await asyncio.to_thread(credentials.load)
                except Exception as error:  # the loaders raise whatever their inputs provoke
                    raise ApiError(f"cannot load credentials: {error}") from error
                if self._credentials.directories != self.directories:
                    self.directories = self._credentials.directories
                    self.directories_changed.set()
            return self._credentials

    @asynccontextmanager
    async def open(
        self, action: str, path: str, query: Mapping[str, str], seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """`action` is the verb and resource, as RBAC names them. `seconds` bounds the body too."""
        access = await self._access()
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.get(
                    access.server + path,
                    params=query,
                    headers={"Authorization": access.authorization} if access.authorization else {},
                    ssl=access.tls,
                    server_hostname=access.server_name,
                    proxy=access.proxy,
                    allow_redirects=False,
                ) as response,
            ):
                if response.status == 401:
                    self.forget_credentials()
                if response.status != 200:
                    raise await _refusal(response, action)
                yield response
        except TimeoutError as error:
            raise ApiError(f"cannot {action}: the API server has gone silent") from error
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, aiohttp.ClientSSLError):
                self.forget_credentials()
            # A proxy's refusal quotes its URL, which may hold a password.
            detail = error.message if isinstance(error, aiohttp.ClientResponseError) else error
            raise ApiError(f"cannot {action}: {type(error).__name__}: {detail}") from error

    async def get(
        self, action: str, path: str, query: Mapping[str, str] | None = None
    ) -> tuple[dict[str, Any], int]:
        """Returns an object and its size in bytes."""
        async with self.open(action, path, query or {}, _REQUEST_SECONDS) as response:
            body = await response.read()
        return _document(action, body), len(body)

    async def pages(
        self, kind: Kind, namespace: str | None, **selectors: str
    ) -> AsyncIterator[tuple[list[Any], str]]:
        """A consistent listing: the objects of each page, with the listing's resource version."""
        action = f"list {kind.plural}"
        limit, token = _FIRST_PAGE, ""
        while True:
            query = {**selectors, "limit": str(limit), "continue": token}
            page, size = await self.get(action, collection(kind, namespace), query)
            items = page.get("items") or []
            position = page["metadata"].get("resourceVersion")
            if not (isinstance(items, list) and position and isinstance(position, str)):
                raise ApiError(f"cannot {action}: the answer is not a list")
            yield items, position
            token = str(page["metadata"].get("continue") or "")
            if not token:
                return
            limit = max(1, min(_LARGEST_PAGE, max(len(items), 1) * _PAGE_BYTES // size))
