"""`endpointsync install`: fills the directory that the controller mounts."""

import asyncio
import secrets
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from endpointsync.commands import CommandError
from endpointsync.config.local import MIB, Local
from endpointsync.support import logs, loopback

if TYPE_CHECKING:  # `doctor` imports this file, and must stay cheap
    from endpointsync.config.settings import Settings

LOADER = "safe.lua"
_PACKAGE = Path(__file__).parent.parent
_STREAM_DICT_BYTES = 8 * MIB
_MARKS_DICT_BYTES = 4 * MIB  # about 16,000 removed pods; only shadow mode touches it
# About 8,000 early pods, or counts for 30,000. Past that, those unused for longest start afresh.
_TRIALS_DICT_BYTES = 4 * MIB
_ANSWER_SECONDS = 5
_STREAM = """\
lua_shared_dict endpointsync_stream {size};
server {{
    listen 127.0.0.1:{port};
    access_log off;
    content_by_lua_block {{ require("cjson.endpointsync.stream").serve() }}
}}
"""
# The controller's own defaults. They are free while we run, but will not be once it has started.
_CONTROLLER_PORTS = frozenset({80, 442, 443, 8181, 8443, 10245, 10246, 10247, 10254})


def lua_files() -> dict[str, bytes]:
    """Our Lua, by path. A wheel has it inside the package, a checkout beside it."""
    source = _PACKAGE / "lua" if (_PACKAGE / "lua").is_dir() else _PACKAGE.parent / "lua"
    return {str(path.relative_to(source)): path.read_bytes() for path in source.rglob("*.lua")}


def _write(path: Path, content: bytes) -> None:
    """Whole or not at all, and readable by nginx, whose user may not be ours."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(content)
    draft.chmod(0o644)
    draft.replace(path)


def has_listener(port: int, settings: Local) -> bool:
    conf = settings.lua_dir / "stream.conf"
    return conf.exists() and f":{port};" in conf.read_text()


def _is_our_listener(port: int, settings: Local) -> bool:
    """Whether nginx already runs from this volume, and has the port from an earlier install."""
    if not has_listener(port, settings):
        return False
    request = b"GET / HTTP/1.0\r\nContent-Length: 0\r\n\r\n"  # no token: it may be a stranger
    try:
        _, body = asyncio.run(loopback.exchange("127.0.0.1", port, request, _ANSWER_SECONDS))
    except OSError:
        return False
    return b'"protocol":' in body


def _port_problem(port: int, settings: Local) -> str:
    ours = (settings.health_addr.port, int(settings.nginx_url.rpartition(":")[2]))
    if port in _CONTROLLER_PORTS or port in ours:
        return "the controller or the sidecar uses it"
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        return "" if _is_our_listener(port, settings) else str(error)
    return ""


def _write_stream(settings: Local) -> None:
    path, port = settings.lua_dir / "stream.conf", settings.stream_port
    # A listener on a taken port would keep nginx from starting.
    if port and not (problem := _port_problem(port, settings)):
        _write(path, _STREAM.format(size=_STREAM_DICT_BYTES, port=port).encode())
        return
    path.unlink(missing_ok=True)
    if port:
        logs.warning("TCP and UDP stay stock: the stream port is taken", port=port, cause=problem)


def install(settings: "Settings") -> int:
    directory, files = settings.lua_dir, lua_files()
    loader = files.pop(LOADER)
    try:
        for folder in sorted({(directory / name).parent for name in files} - {directory}):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)
        for name, content in files.items():
            _write(directory / name, content)
        # A running nginx has read the token and may hold the lock, so those two stay.
        for name, text in (("token", secrets.token_hex(32) + "\n"), ("lock", "")):
            if not (directory / name).exists():
                _write(directory / name, text.encode())
        http = f"lua_shared_dict endpointsync_http {settings.dict_size};\n"
        http += f"lua_shared_dict endpointsync_marks {_MARKS_DICT_BYTES};\n"
        http += f"lua_shared_dict endpointsync_trials {_TRIALS_DICT_BYTES};\n"
        _write(directory / "http.conf", http.encode())
        _write_stream(settings)
        _write(directory / LOADER, loader)  # last: without it, nginx runs none of the rest
    except OSError as error:
        raise CommandError(f"cannot install into ENDPOINTSYNC_LUA_DIR: {error}") from error
    logs.info("installed", directory=directory)
    return 0
