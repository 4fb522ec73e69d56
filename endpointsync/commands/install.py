"""`endpointsync install`: fills the volume through which our Lua module gets into nginx.

It runs in an init container. The ingress controller mounts the volume at /etc/nginx/lua/cjson, so
when ingress-nginx's Lua requires `cjson.safe`, it gets our safe.lua (the *loader*). That returns
the real module and starts ours. Besides the Lua files, the volume gets:

 * `token`, the secret that the sidecar shows to the Lua module;
 * `lock`, the file that nginx's workers lock while they apply an update from the sidecar;
 * http.conf, which declares our shared dicts, and which the controller's http-snippet includes;
 * stream.conf, which does the same for TCP and UDP, and adds a port on loopback for the sidecar.

It is safe to run again while nginx is running.
"""

import asyncio
import secrets
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from endpointsync.commands import CommandError
from endpointsync.config.local import MIB, LocalSettings
from endpointsync.support import logs, loopback

# `doctor` imports this file, and must not spend memory on pydantic, which the settings import.
if TYPE_CHECKING:
    from endpointsync.config.settings import Settings

LOADER = "safe.lua"
_PACKAGE = Path(__file__).parent.parent
_STREAM_DICT_BYTES = 8 * MIB
# In shadow mode, this dict lists the removed pods, so that nginx can count the requests that still
# go to them. It holds about 16,000.
_REMOVED_PODS_DICT_BYTES = 4 * MIB
# This dict tracks the new pods that get few requests until they have answered one well, and counts
# the requests in flight to each pod. It holds about 8,000 such pods, or counts for 30,000. When it
# is full, the records that have been unused for longest are dropped, and those pods start afresh.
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
# The controller's default ports. They are free while the init container runs, so a test would pass,
# but the controller needs them once it starts.
_CONTROLLER_PORTS = frozenset({80, 442, 443, 8181, 8443, 10245, 10246, 10247, 10254})


def lua_files() -> dict[str, bytes]:
    """Returns the content of each Lua file, by its relative path. A wheel has the files inside the
    package, and a checkout has them beside it."""
    source = _PACKAGE / "lua" if (_PACKAGE / "lua").is_dir() else _PACKAGE.parent / "lua"
    return {str(path.relative_to(source)): path.read_bytes() for path in source.rglob("*.lua")}


def _write(path: Path, content: bytes) -> None:
    """Replaces a file atomically, so that nginx never reads half of it. Everyone may read the file,
    because nginx may run as another user."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(content)
    draft.chmod(0o644)
    draft.replace(path)


def has_listener(port: int, settings: LocalSettings) -> bool:
    """Whether the installed stream.conf makes nginx listen on this port."""
    conf = settings.lua_dir / "stream.conf"
    return conf.exists() and f":{port};" in conf.read_text()


def _is_our_listener(port: int, settings: LocalSettings) -> bool:
    """Whether the program on this port is our own Lua module, in an nginx that is already running
    with the files of an earlier install."""
    if not has_listener(port, settings):
        return False
    # The request has no token, because another program may own the port. The module's refusal is
    # enough to recognise it.
    request = b"GET / HTTP/1.0\r\nContent-Length: 0\r\n\r\n"
    try:
        _, body = asyncio.run(loopback.exchange("127.0.0.1", port, request, _ANSWER_SECONDS))
    except OSError:
        return False
    return b'"protocol":' in body


def _port_problem(port: int, settings: LocalSettings) -> str:
    """Says why nginx could not listen on this port, or returns "" if it can."""
    ours = (settings.health_addr.port, int(settings.nginx_url.rpartition(":")[2]))
    if port in _CONTROLLER_PORTS or port in ours:
        return "the controller or the sidecar uses it"
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        return "" if _is_our_listener(port, settings) else str(error)
    return ""


def _write_stream(settings: LocalSettings) -> None:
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
        http += f"lua_shared_dict endpointsync_marks {_REMOVED_PODS_DICT_BYTES};\n"
        http += f"lua_shared_dict endpointsync_trials {_TRIALS_DICT_BYTES};\n"
        _write(directory / "http.conf", http.encode())
        _write_stream(settings)
        # The loader comes last. Without it nginx runs none of our Lua, so it never loads a
        # half-installed module.
        _write(directory / LOADER, loader)
    except OSError as error:
        raise CommandError(f"cannot install into ENDPOINTSYNC_LUA_DIR: {error}") from error
    logs.info("installed", directory=directory)
    return 0
