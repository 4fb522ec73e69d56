"""`pause` and `resume`. A pause needs neither the API server nor a working sidecar."""

import asyncio
import contextlib
import time

from endpointsync.commands import CommandError
from endpointsync.commands.client import ask
from endpointsync.config.local import Local, pause_file
from endpointsync.dataplane import nginx
from endpointsync.dataplane.nginx import Channel, NginxError

_RESUME_SECONDS = 5


async def _release(url: str, settings: Local) -> str:
    try:
        await Channel(url, settings.lua_dir).call("release", {})
    except NginxError as error:
        return str(error)
    return ""


async def _pause(settings: Local) -> list[str]:
    problems = {plane: await _release(url, settings) for plane, url in nginx.urls(settings).items()}
    if problems["http"]:  # the sidecar may have learnt another status port from the pod
        with contextlib.suppress(CommandError):
            url = (await ask(settings, "status", 2))["nginx_url"]
            problems["http"] = await _release(url, settings)
    return [f"{plane}: {problem}" for plane, problem in problems.items() if problem]


def pause(settings: Local) -> int:
    try:
        pause_file(settings).touch()  # first, or the sidecar would claim the lease straight back
    except OSError as error:
        raise CommandError(f"cannot record the pause in ENDPOINTSYNC_LUA_DIR: {error}") from error
    if problems := asyncio.run(_pause(settings)):
        raise CommandError(f"paused, but it may take a lease to show: {'; '.join(problems)}")
    print("Paused. nginx is on the controller's lists until `endpointsync resume`.")
    return 0


async def _resumed(settings: Local) -> str:
    deadline = time.monotonic() + _RESUME_SECONDS
    while True:
        try:
            status = await ask(settings, "status", _RESUME_SECONDS)
        except CommandError as error:
            return f"Resumed, but {error}"
        if status["healthy"] and not any(plane["pending"] for plane in status["planes"].values()):
            return f"Resumed in mode {status['mode']}."
        if status["mode"] == "off" or time.monotonic() > deadline:
            return f"Resumed, but not yet in effect: {status['problem'] or 'still pushing'}"
        await asyncio.sleep(0.05)


def resume(settings: Local) -> int:
    try:
        pause_file(settings).unlink(missing_ok=True)
    except OSError as error:
        raise CommandError(f"cannot lift the pause in ENDPOINTSYNC_LUA_DIR: {error}") from error
    print(asyncio.run(_resumed(settings)))
    return 0
