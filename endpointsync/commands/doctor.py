"""`endpointsync doctor`: checks each part of an installation, and gives the fix for a failure."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

from endpointsync.cluster import own_pod
from endpointsync.cluster.api import Api, ApiError, collection
from endpointsync.cluster.own_pod import Controller
from endpointsync.commands import CommandError
from endpointsync.commands.install import has_include, include_line, lua_files
from endpointsync.commands.query import ask, show
from endpointsync.compute.objects import Kind
from endpointsync.config.settings import Settings
from endpointsync.dataplane import nginx
from endpointsync.dataplane.nginx import Channel, NginxError

_OLDEST, _NEWEST = (1, 9), (1, 15)
_INIT = "run `endpointsync install` in an init container, from this image and on this volume"
_NGINX_FIXES = {
    "unreachable": "check that nginx runs, and ENDPOINTSYNC_NGINX_URL against its --status-port",
    "absent": "mount the volume in the controller at /etc/nginx/lua/cjson (under /chroot in the"
    " chroot image) and restart the pod; if it is mounted, look for endpointsync in nginx's log",
    "token": "mount the same volume in the init container, the sidecar and the controller",
    "protocol": "use one image for the init container and the sidecar, and restart the pod",
    "passive": "add the snippet if it is missing; if the host is unknown, use a tested version",
}
_STREAM_FIX = (
    "set the same free ENDPOINTSYNC_STREAM_PORT for the init container and the sidecar, and add"
    " the stream-snippet"
)


class Check(NamedTuple):
    name: str
    result: str  # ok, failed or skipped
    detail: str
    fix: str = ""


def _check(name: str, problem: str, fine: str, fix: str) -> Check:
    return Check(name, "failed", problem, fix) if problem else Check(name, "ok", fine)


def _mount(settings: Settings) -> Iterator[Check]:
    directory, files = settings.lua_dir, lua_files()
    needed = [*files, "token", "lock", "http.conf"]
    missing = [name for name in needed if not os.access(directory / name, os.R_OK)]
    lacks = f"{directory} lacks {', '.join(sorted(missing)[-3:])}" if missing else ""
    yield _check("mount", lacks, f"{directory} is complete", _INIT)
    if missing:
        return
    other = [name for name, content in files.items() if (directory / name).read_bytes() != content]
    differs = f"{other[0]} is from another version" if other else ""
    yield _check("lua version", differs, "the installed Lua is this version's", _INIT)
    read_only = "" if os.access(directory, os.W_OK) else f"{directory} is read-only"
    yield _check("pause", read_only, "can be recorded", "mount the volume writable in the sidecar")
    if port := settings.stream_port:
        conf = directory / "stream.conf"
        listens = conf.exists() and f":{port};" in conf.read_text()
        problem = "" if listens else f"install set up no listener on {port}; was it taken?"
        yield _check("stream port", problem, f"{port} is set up", _STREAM_FIX)


async def _permissions(api: Api, namespace: str | None) -> AsyncIterator[Check]:
    fix = "run under the controller's ServiceAccount; with a scoped one, see WATCH_NAMESPACE"
    for kind in Kind:
        path, problem = collection(kind, namespace), ""
        try:
            page, _ = await api.get(f"list {kind.plural}", path, {"limit": "1"})
            watch = {"watch": "true", "resourceVersion": page["metadata"]["resourceVersion"]}
            async with api.open(f"watch {kind.plural}", path, watch, 10):
                pass
        except ApiError as error:
            problem = str(error)
        if problem and kind is Kind.INGRESS:
            problem += "; all works but the canary hold"
        yield _check("permissions", problem, f"may list and watch {kind.plural}", fix)


async def _snippets(api: Api, found: Controller, settings: Settings) -> AsyncIterator[Check]:
    namespace, _, name = (found.configmap or "").partition("/")
    try:
        if not name:
            raise ApiError("the controller's --configmap is not known")
        path = f"/api/v1/namespaces/{namespace}/configmaps/{name}"
        data = (await api.get("get configmaps", path))[0].get("data") or {}
    except ApiError as error:
        yield Check("snippets", "skipped", str(error))
        return
    for plane in nginx.urls(settings):
        key, line = f"{plane}-snippet", include_line(plane)
        problem = "" if has_include(data.get(key, ""), plane) else f"{key} lacks our include"
        fix = f"add `{line}` to {key} in the ConfigMap {found.configmap}"
        yield _check("snippets", problem, f"{key} includes ours", fix)


def _controller(found: Controller) -> Iterator[Check]:
    unknown = found.note if found.zone is None else ""
    fix = "set POD_NAME and POD_NAMESPACE, or ENDPOINTSYNC_TOPOLOGY_ROUTING and ENDPOINTSYNC_ZONE"
    yield _check(
        "controller flags", unknown, f"watches {found.namespace or 'every namespace'}", fix
    )
    if found.version is None:
        yield Check("controller version", "skipped", "unknown; ENDPOINTSYNC_CONTROLLER_VERSION")
        return
    version = ".".join(map(str, found.version))
    untested = "" if _OLDEST <= found.version[:2] <= _NEWEST else f"{version} is not tested"
    yield _check("controller version", untested, version, "use ingress-nginx 1.9 to 1.15")


async def _attachment(plane: str, url: str, settings: Settings) -> Check:
    channel, name = Channel(url, settings.lua_dir), f"{plane} module"
    try:
        state = await channel.call("state")
    except NginxError as error:
        fix = _NGINX_FIXES.get(error.cause, "look for endpointsync in nginx's log")
        closed = plane == "stream" and error.cause == "unreachable"
        return Check(name, "failed", str(error), _STREAM_FIX if closed else fix)
    detail = f"attached in {state.attached_workers} of {state.workers} workers at {url}"
    problem = detail if state.attached_workers < state.workers else ""
    return _check(name, problem, detail, "look for a failed worker start in nginx's log")


async def _sidecar(settings: Settings) -> list[Check]:
    try:
        status = await ask(settings, "status")
    except CommandError as error:
        fix = "start `endpointsync run`, on an ENDPOINTSYNC_HEALTH_ADDR that nothing else uses"
        return [Check("sidecar", "failed", str(error), fix)]
    fix = "fix the failures above; `endpointsync status` tells more"
    if status["paused"] or status["mode"] == "off":
        fix = "run `endpointsync resume`" if status["paused"] else "set ENDPOINTSYNC_MODE"
    ignored = "; ".join(status["setting_problems"])
    return [
        _check("live settings", ignored, "none is ignored", "correct the ConfigMap endpointsync"),
        _check("sidecar", status["problem"], f"healthy in mode {status['mode']}", fix),
    ]


async def _examine(settings: Settings) -> list[Check]:
    checks, urls, api = list(_mount(settings)), nginx.urls(settings), Api()
    try:
        found = await own_pod.discover(api, settings)
        urls["http"] = found.nginx_url
        checks += _controller(found)
        checks += [check async for check in _permissions(api, found.namespace)]
        checks += [check async for check in _snippets(api, found, settings)]
    except ApiError as error:
        fix = "mount the ServiceAccount's token, and let the pod reach the API server"
        checks.append(Check("api server", "failed", str(error), fix))
    finally:
        await api.close()
    checks += [await _attachment(plane, url, settings) for plane, url in urls.items()]
    return checks + await _sidecar(settings)


def _lines(document: Any) -> Iterator[str]:
    for check in document["checks"]:
        yield f"{check['result']:<8} {check['name']:<19} {check['detail']}"
        if check["fix"]:
            yield f"{'':<8} {'':<19} fix: {check['fix']}"


def doctor(settings: Settings, as_json: bool) -> int:
    checks = asyncio.run(_examine(settings))
    ok = all(check.result != "failed" for check in checks)
    show({"ok": ok, "checks": [check._asdict() for check in checks]}, as_json, _lines)
    return 0 if ok else 1
