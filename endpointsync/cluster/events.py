"""Turns the bytes of a Kubernetes watch into events, however the network has split them.

A watch sends one JSON event on each line. To bound memory, an object over MAX_EVENT_BYTES is not
decoded. Its metadata is *salvaged* from the first bytes instead, so that the caller can mark that
one object as unusable and carry on with the rest.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

# etcd takes objects of up to 1.5 MB, which come to a few MB as JSON.
MAX_EVENT_BYTES = 8 * 1024 * 1024
# This key is added to an oversized object in a list, of which only the metadata is kept.
OVERSIZED = "endpointsync/oversized"
_METADATA = re.compile(r'.{0,200}?"metadata":\s*', re.DOTALL)


class BrokenStream(Exception):
    """An event is lost and we cannot tell which object it was about."""


class Event(NamedTuple):
    type: str
    object: Any
    oversized: bool = False  # If true, `object` has only its metadata.


def decode(line: bytes | bytearray | str) -> Event:
    try:
        event = orjson.loads(line)
        return Event(str(event["type"]), event["object"])
    except (ValueError, KeyError, TypeError) as error:
        raise BrokenStream(f"not a watch event: {line[:80]!r}") from error


def _salvage(head: bytearray) -> Event:
    """Returns the type and metadata of an oversized event, read from its first bytes."""
    text = head.decode(errors="replace")
    if found := re.match(r'\s*\{\s*"type":\s*"(\w+)".{0,200}?"metadata":\s*', text):
        try:
            metadata, _ = json.JSONDecoder().raw_decode(text, found.end())
            return Event(found[1], {"metadata": metadata}, oversized=True)
        except (ValueError, RecursionError):
            pass
    raise BrokenStream(f"an event is over the limit of {MAX_EVENT_BYTES} bytes")


def salvage_page(head: bytearray) -> dict[str, Any] | None:
    """Takes the first bytes of a list's page whose only object is oversized. Returns a page with
    just that object's metadata, or None if the bytes are not such a page."""
    text, decoder = head.decode(errors="replace"), json.JSONDecoder()
    found, at = [], 0
    try:
        for _ in ("the page's", "the object's"):
            if not (start := _METADATA.match(text, at)):
                return None
            metadata, at = decoder.raw_decode(text, start.end())
            found.append(metadata)
    except (ValueError, RecursionError):
        return None
    # The page has a second object, so the server has ignored `limit=1`. To skip the rest of the
    # page would lose objects.
    if text.find('"metadata":', at) >= 0:
        return None
    return {"metadata": found[0], "items": [{"metadata": found[1], OVERSIZED: True}]}


class EventReader:
    """Splits the stream of one connection into events. An event that the end of the connection cuts
    short is never yielded, unless it was oversized and has already been salvaged."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._skipping = False

    @property
    def mid_event(self) -> bool:
        return self._skipping or bool(self._line.strip())

    def feed(self, chunk: bytes) -> Iterator[Event]:
        *whole, rest = chunk.split(b"\n")
        for part in whole:
            yield from self._add(part)
            line, self._line, self._skipping = self._line, bytearray(), False
            if line and not line.isspace():
                yield decode(line)
        yield from self._add(rest)

    def _add(self, part: bytes) -> Iterator[Event]:
        if not self._skipping:
            self._line += part
            if len(self._line) > MAX_EVENT_BYTES:
                head, self._line, self._skipping = self._line, bytearray(), True
                yield _salvage(head)
