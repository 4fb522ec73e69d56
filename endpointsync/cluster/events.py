"""Turns the bytes of a watch into events, however the network has cut them."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

# etcd takes objects of up to 1.5 MB, which come to a few MB as JSON.
MAX_EVENT_BYTES = 8 * 1024 * 1024
OVERSIZED = "endpointsync/oversized"  # marks a listed object that has only its metadata
_METADATA = re.compile(r'.{0,200}?"metadata":\s*', re.DOTALL)


class BrokenStream(Exception):
    """An event is lost and we cannot tell which object it was about."""


class Event(NamedTuple):
    type: str
    object: Any
    oversized: bool = False  # if so, the object has only its metadata


def decode(line: bytes | bytearray | str) -> Event:
    try:
        event = orjson.loads(line)
        return Event(str(event["type"]), event["object"])
    except (ValueError, KeyError, TypeError) as error:
        raise BrokenStream(f"not a watch event: {line[:80]!r}") from error


def _salvage(head: bytearray) -> Event:
    text = head.decode(errors="replace")
    if found := re.match(r'\s*\{\s*"type":\s*"(\w+)".{0,200}?"metadata":\s*', text):
        try:
            metadata, _ = json.JSONDecoder().raw_decode(text, found.end())
            return Event(found[1], {"metadata": metadata}, oversized=True)
        except (ValueError, RecursionError):
            pass
    raise BrokenStream(f"an event is over the limit of {MAX_EVENT_BYTES} bytes")


def salvage_page(head: bytearray) -> dict[str, Any] | None:
    """From the start of a page whose one object is over the limit, a page that names it."""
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
    if text.find('"metadata":', at) >= 0:  # a second object: the server ignores our limit
        return None
    return {"metadata": found[0], "items": [{"metadata": found[1], OVERSIZED: True}]}


class EventReader:
    """One for each connection. An event that the connection's end cuts short is never yielded."""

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
