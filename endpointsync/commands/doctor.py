"""`endpointsync doctor`: checks each part of an installation, and gives the fix for a failure.

It runs in the sidecar's container, and works even if the sidecar is down. It checks, in this order,
the volume that is shared with the ingress controller, the cluster (flags, RBAC and snippets), the
Lua module inside nginx, and the sidecar's own status. It exits 1 if a check has failed, but not for
a warning.

A *plane* is nginx's http or stream subsystem. The Lua module is *attached* in a worker once it has
hooked into ingress-nginx's balancer, and is *passive* if it has loaded but could not do so. With
*rules first*, a ready pod is *withheld* from requests until nginx has loaded a changed Ingress or
ConfigMap.
"""

import asyncio
import fcntl
import os
from collections.abc import Iterator
from typing import Any

from endpointsync.api.check import Check, check
from endpointsync.api.pace import STUCK_SECONDS, Pace
from endpointsync.commands import CommandError, text
from endpointsync.commands.client import ask, show
from endpointsync.commands.install import has_listener, lua_files
from endpointsync.commands.status import (
    comparison,
    failing_withheld,
    idle_namespaces,
    setting,
    unloaded,
)
from endpointsync.config.local import MIB, LocalSettings
from endpointsync.nginx import channel
from endpointsync.nginx.channel import Channel, NginxError
from endpointsync.runtime import memory

# The memory that it takes to load the Kubernetes client.
_CLIENT_BYTES = 48 * MIB
# The cluster's checks make several requests to the API server, and each may time out.
_CLUSTER_SECONDS = 120
_INIT = "run `endpointsync install` in an init container, from this image and on this volume"
# The fix for each cause of a failed request to the Lua module.
_NGINX_FIXES = {
    "unreachable": "check that nginx runs, and ENDPOINTSYNC_NGINX_URL against its --status-port",
    "absent": "mount the volume in the controller at /etc/nginx/lua/cjson (under /chroot in the"
    " chroot image) and restart the pod; if it is mounted, look for endpointsync in nginx's log",
    "token": "mount the same volume in the init container, the sidecar and the controller",
    "protocol": "use one image for the init container and the sidecar, and restart the pod",
    "passive": "add the snippet if it is missing; for an unknown ingress-nginx or platform, use"
    " a tested controller image",
}
_SLOW_FIX = (
    "none in enforce mode, which keeps pods current meanwhile; the controller counts as stuck after"
    f" {STUCK_SECONDS // 60} min without an update"
)
_STUCK_FIX = (
    "look for failing reloads in the controller's log; until it catches up, a pause, an"
    " uninstall or a failed sidecar would put nginx on its old lists"
)
_STREAM_FIX = (
    "set the same free ENDPOINTSYNC_STREAM_PORT for the init container and the sidecar, and add"
    " the stream-snippet"
)


def _mount(settings: LocalSettings) -> Iterator[Check]:
    """Checks that `install` has filled the shared volume with this version's files, that `pause`
    can write its file there, and that the stream port is set up if there is one."""
    directory, files = settings.lua_dir, lua_files()
    needed = [*files, "token", "lock", "http.conf"]
    missing = [name for name in needed if not os.access(directory / name, os.R_OK)]
    lacks = f"{directory} lacks {text.some(sorted(missing, reverse=True), 3)}" if missing else ""
    yield check("mount", lacks, f"{directory} is complete", _INIT)
    if missing:
        return
    other = [name for name, content in files.items() if (directory / name).read_bytes() != content]
    differs = f"{other[0]} is from another version" if other else ""
    yield check("lua version", differs, "the installed Lua is this version's", _INIT)
    read_only = "" if os.access(directory, os.W_OK) else f"{directory} is read-only"
    yield check("pause", read_only, "can be recorded", "mount the volume writable in the sidecar")
    if port := settings.stream_port:
        listens = has_listener(port, settings)
        problem = "" if listens else f"install set up no listener on {port}; was it taken?"
        yield check("stream port", problem, f"{port} is set up", _STREAM_FIX)


async def _attachment(plane: str, url: str, settings: LocalSettings) -> Check:
    name = f"{plane} module"
    try:
        state = await Channel(url, settings.lua_dir).call("state")
    except NginxError as error:
        fix = _NGINX_FIXES.get(error.cause, "look for endpointsync in nginx's log")
        closed = plane == "stream" and error.cause == "unreachable"
        return Check(name, "failed", str(error), _STREAM_FIX if closed else fix)
    detail = f"attached in {state.attached_workers} of {state.workers} workers at {url}"
    problem = detail if state.attached_workers < state.workers else ""
    return check(name, problem, detail, "look for a failed worker start in nginx's log")


def _allow_list(status: Any) -> Iterator[Check]:
    """Names the allowed namespaces in which the sidecar has no backend. It fails only if that is
    true of all of them, because the sidecar then changes no traffic at all."""
    if idle := status["idle_namespaces"]:
        detail = f"matches {idle_namespaces(status)}"
        nothing = detail if idle == status["allowed_namespaces"] else ""
        yield check("allow list", nothing, detail, "correct ENDPOINTSYNC_ALLOW_NAMESPACES")


def _controller_lag(status: Any) -> Iterator[Check]:
    for name, plane in status["planes"].items():
        rules, counts = unloaded(status) if name == "http" else "", plane["backends"]
        detail = "; ".join(filter(None, [f"{name}: {comparison(plane)}", rules]))
        if not (plane["comparable"] and counts["held"] + counts["observed"]):
            yield Check("controller lag", "skipped", detail)
        elif plane["controller_pace"] == Pace.SLOW:
            yield Check("controller lag", "warning", detail, _SLOW_FIX)
        else:
            is_stuck = plane["controller_pace"] == Pace.STUCK
            yield check("controller lag", detail * is_stuck, detail, _STUCK_FIX)


def _withheld(status: Any) -> Iterator[Check]:
    if problem := failing_withheld(status):
        fix = "run `endpointsync explain` on such a backend; it gives the ways out"
        yield Check("withheld pods", "failed", problem, fix)


def _conflicts(status: Any) -> Iterator[Check]:
    """Warns of each setting in the ConfigMap endpointsync that overrides one in the pod spec."""
    for each in status["settings"]:
        if each["overrides"] is not None:
            fix = (
                "delete that key from the ConfigMap endpointsync, or a rollback will not change it"
            )
            yield Check("setting conflict", "warning", setting(each), fix)


def _rules_first(status: Any) -> Iterator[Check]:
    if not status["rules_first"]:
        detail = "off: new pods get requests before the access rules that were written with them"
        fix = "unset ENDPOINTSYNC_RULES_FIRST once the controller has caught up"
        yield Check("rules first", "warning", detail, fix)


def _sidecar(status: Any) -> list[Check]:
    fix = "fix the failures above; `endpointsync status` tells more"
    if status["paused"] or status["mode"] == "off":
        fix = "run `endpointsync resume`" if status["paused"] else "set ENDPOINTSYNC_MODE"
    ignored, unknown = "; ".join(status["setting_problems"]), "; ".join(status["ignored_variables"])
    return [
        check("variables", unknown, "none is ignored", "correct the sidecar's environment"),
        check("live settings", ignored, "none is ignored", "correct the ConfigMap endpointsync"),
        *_conflicts(status),
        *_allow_list(status),
        *_rules_first(status),
        *_controller_lag(status),
        *_withheld(status),
        check("sidecar", status["problem"], f"healthy in mode {status['mode']}", fix),
    ]


async def _cluster_without_the_sidecar(settings: LocalSettings) -> Any:
    """Makes the cluster's checks in this process, for when the sidecar does not answer.

    That loads the Kubernetes client, which could push the container over its memory limit. So a
    lock lets only one `doctor` do it at a time, and it skips the checks if too little memory is
    left.
    """
    fcntl.flock(os.open(__file__, os.O_RDONLY), fcntl.LOCK_EX)  # until this process ends
    container = memory.Container.read()
    if container and container.room() < _CLIENT_BYTES:
        skipped = Check("api server", "skipped", "too near the container's memory limit")
        return {"nginx_url": settings.nginx_url, "checks": [skipped._asdict()]}
    from endpointsync.api import cluster_checks
    from endpointsync.config.settings import from_environment

    return await cluster_checks.examine(from_environment(os.environ)[0])


async def _examine(settings: LocalSettings) -> list[Check]:
    try:
        # This call has a short timeout, so a hung sidecar shows before the long wait of the next.
        await ask(settings, "status")
        cluster = await ask(settings, "cluster-checks", _CLUSTER_SECONDS)
        sidecar = _sidecar(await ask(settings, "status"))
    except CommandError as error:
        fix = "start `endpointsync run`, on an ENDPOINTSYNC_HEALTH_ADDR that nothing else uses"
        sidecar = [Check("sidecar", "failed", str(error), fix)]
        cluster = await _cluster_without_the_sidecar(settings)
    urls = channel.urls(settings) | {"http": cluster["nginx_url"]}
    attachments = [await _attachment(plane, url, settings) for plane, url in urls.items()]
    return [*_mount(settings), *(Check(**c) for c in cluster["checks"]), *attachments, *sidecar]


def _lines(document: Any) -> Iterator[str]:
    for each in document["checks"]:
        yield f"{each['result']:<8} {each['name']:<19} {each['detail']}"
        if each["fix"]:
            yield f"{'':<8} {'':<19} fix: {each['fix']}"


def doctor(settings: LocalSettings, as_json: bool) -> int:
    checks = asyncio.run(_examine(settings))
    ok = all(each.result != "failed" for each in checks)
    show({"ok": ok, "checks": [each._asdict() for each in checks]}, as_json, _lines)
    return 0 if ok else 1
