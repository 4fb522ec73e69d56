"""The few settings that a command needs in order to reach this pod's sidecar and nginx.

Commands such as `status` run in the sidecar's container, and count towards its memory limit.
Validating the environment variables with pydantic would double the memory that they take. So the
sidecar saves its validated settings on the shared volume (`lua_dir`), and a command that has the
very same variables reads them from there.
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


class LocalSettings(Protocol):
    """The settings that commands use. The full Settings class satisfies this protocol too."""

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
    """Strips what editors and templates leave around a value: a byte order mark, white space and
    quotes."""
    text = text.removeprefix("\ufeff").strip()
    while len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1].strip()
    return text


def lua_dir(environ: Mapping[str, str]) -> Path:
    return Path(unquote(environ.get(f"{PREFIX}LUA_DIR", "")) or LUA_DIR)


def pause_file(settings: LocalSettings) -> Path:
    """The sidecar is paused while this file exists. It is in the pod's emptyDir, so a pause
    outlives a restart of either container."""
    return settings.lua_dir / _PAUSED


def is_paused(settings: LocalSettings) -> bool:
    # This runs before every update to nginx, and building a Path would be slow.
    return os.access(f"{settings.lua_dir}/{_PAUSED}", os.F_OK)


def _ours(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in environ.items() if name.upper().startswith(PREFIX)}


def save(settings: LocalSettings, warnings: list[str], environ: Mapping[str, str]) -> None:
    saved = [
        _ours(environ),
        warnings,
        settings.nginx_url,
        settings.stream_port,
        settings.health_addr,
    ]
    with contextlib.suppress(OSError):  # `doctor` reports a volume that cannot be written
        (settings.lua_dir / _SAVED).write_text(json.dumps(saved))


def recall(environ: Mapping[str, str]) -> tuple[LocalSettings, list[str]] | None:
    """Returns the settings and warnings that the sidecar has saved. Returns None if there are none,
    or if they came from other variables than those in `environ`."""
    directory = lua_dir(environ)
    try:
        variables, warnings, url, port, health = json.loads((directory / _SAVED).read_bytes())
    except (OSError, ValueError):
        return None
    if variables != _ours(environ):
        return None
    return _Saved(directory, url, port, Address(*health)), warnings
