"""The few settings that a command needs in order to reach this pod's sidecar and nginx.

Commands count towards the sidecar's memory limit, and validating variables would double what they
take. So the sidecar saves its result, and a command with the very same variables uses that.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

PREFIX = "ENDPOINTSYNC_"
MIB = 1024 * 1024
LUA_DIR = Path("/etc/nginx/lua/cjson")
ALL_IS_A_NAME = "`all` is the name of one namespace; write * for all of them"
_SAVED, _PAUSED = "settings.json", "paused"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Local(Protocol):
    """The full settings are one too."""

    @property
    def lua_dir(self) -> Path: ...
    @property
    def nginx_url(self) -> str: ...
    @property
    def stream_port(self) -> int | None: ...
    @property
    def health_addr(self) -> Address: ...


class _Saved(NamedTuple):
    lua_dir: Path
    nginx_url: str
    stream_port: int | None
    health_addr: Address


def unquote(text: str) -> str:
    text = text.removeprefix("\ufeff").strip()
    while len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1].strip()
    return text


def lua_dir(environ: Mapping[str, str]) -> Path:
    return Path(unquote(environ.get(f"{PREFIX}LUA_DIR", "")) or LUA_DIR)


def pause_file(settings: Local) -> Path:
    """It lies in the pod's emptyDir, so it outlives a restart of either container."""
    return settings.lua_dir / _PAUSED


def is_paused(settings: Local) -> bool:
    return os.access(f"{settings.lua_dir}/{_PAUSED}", os.F_OK)  # each push asks; a Path is slow


def _ours(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in environ.items() if name.upper().startswith(PREFIX)}


def save(settings: Local, warnings: list[str], environ: Mapping[str, str]) -> None:
    saved = [
        _ours(environ),
        warnings,
        settings.nginx_url,
        settings.stream_port,
        settings.health_addr,
    ]
    with contextlib.suppress(OSError):  # `doctor` reports a volume that cannot be written
        (settings.lua_dir / _SAVED).write_text(json.dumps(saved))


def recall(environ: Mapping[str, str]) -> tuple[Local, list[str]] | None:
    """What the sidecar has made of these variables, if it has seen them, with its warnings."""
    directory = lua_dir(environ)
    try:
        variables, warnings, url, port, health = json.loads((directory / _SAVED).read_bytes())
    except (OSError, ValueError):
        return None
    if variables != _ours(environ):
        return None
    return _Saved(directory, url, port, Address(*health)), warnings
