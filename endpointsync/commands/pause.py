"""`endpointsync pause` and `resume`: the emergency stop for one replica, and its end.

nginx uses the sidecar's lists of pods only while the sidecar holds a *lease*. `pause` leaves a file
on the shared volume, which keeps the sidecar from taking the lease. It then tells nginx directly to
end the lease in each *plane* (http and stream), so nginx returns to the ingress controller's lists
at once. That needs neither the API server nor a working sidecar. `resume` deletes the file.

The controller's lists may be old, so `pause` also says what the change means for traffic. An
*ejected* pod is one that the sidecar has left out because it accepts no connection.
"""

import asyncio
import contextlib
import time
from typing import Any

from endpointsync.commands import CommandError, text
from endpointsync.commands.client import ask, is_unhealthy, show
from endpointsync.config.local import LocalSettings, pause_file
from endpointsync.model.resolve import Options
from endpointsync.nginx import channel
from endpointsync.nginx.channel import Channel, NginxError

_RESUME_SECONDS = 5
_POLL_SECONDS = 0.05
# This is short because the sidecar may be hung, which can be the reason for the pause.
_ASK_SECONDS = 2


async def _release(url: str, settings: LocalSettings) -> str:
    """Tells nginx to end the lease. Returns the error, or "" on success."""
    try:
        await Channel(url, settings.lua_dir).call("release", {})
    except NginxError as error:
        return str(error)
    return ""


async def _pause(settings: LocalSettings) -> list[str]:
    problems = {
        plane: await _release(url, settings) for plane, url in channel.urls(settings).items()
    }
    # The controller's flags may have moved nginx's status port. The sidecar has read them from the
    # pod, so it may know the right URL.
    if problems["http"]:
        with contextlib.suppress(CommandError):
            url = (await ask(settings, "status", _ASK_SECONDS))["nginx_url"]
            problems["http"] = await _release(url, settings)
    return [f"{plane}: {problem}" for plane, problem in problems.items() if problem]


async def _consequences(
    settings: LocalSettings, allowed_namespaces: list[str], verb: str
) -> list[str]:
    """Says which backends return to older lists under a pause. `verb` is "fell" or "would fall".
    Those outside the allowed namespaces have had the controller's lists all along."""
    try:
        diff = await ask(settings, "diff", _ASK_SECONDS)
    except CommandError as error:
        return [f"How many backends {verb} back to old lists is not known: {error}"]
    options = Options(allow_namespaces=frozenset(allowed_namespaces))
    rows = [each for each in diff["differences"] if options.allows(each["service"])]
    if not rows:
        unknown = f"How many backends {verb} back to old lists is not known: {diff['problem']}"
        return [f"0 backends {verb} back to old lists." if diff["complete"] else unknown]
    lines = [f"{text.count(len(rows), 'backend')} {verb} back to old lists; `diff` shows them."]
    if behind := max(each["behind_seconds"] or 0 for each in rows):
        lines.append(f"The controller is up to {text.duration(behind)} behind.")
    if dead := [each["backend"] for each in rows if each["no_pod_in_common"]]:
        names = text.some(dead, 5)
        lines.append(f"The controller lists no ready pod, so requests may all fail, for: {names}")
    return lines


async def _after_the_pause(settings: LocalSettings) -> list[str]:
    try:
        status = await ask(settings, "status", _ASK_SECONDS)
    except CommandError as error:
        return [f"How many backends fell back to old lists is not known: {error}"]
    if status["mode"] != "enforce":
        return [f"No traffic has changed: the mode is {status['mode']}."]
    ejections = ["Every ejection has ended."] if status["eject"] else []
    return await _consequences(settings, status["allowed_namespaces"], "fell") + ejections


async def _dry_run(settings: LocalSettings) -> list[str]:
    status = await ask(settings, "status")
    if status["mode"] != "enforce" or status["paused"]:
        why = "it is paused" if status["paused"] else f"the mode is {status['mode']}"
        return [f"A pause would change no traffic: {why}."]
    lines = ["Nothing was changed."]
    lines += await _consequences(settings, status["allowed_namespaces"], "would fall")
    if ejected := sum(len(plane["ejected"]) for plane in status["planes"].values()):
        lines.append(f"{text.count(ejected, 'ejected pod')} would get requests again.")
    return lines


def pause(settings: LocalSettings, dry_run: bool) -> int:
    if dry_run:
        show(asyncio.run(_dry_run(settings)), False, iter)
        return 0
    try:
        # The file must exist before the lease ends, or the sidecar would take a new one at once.
        pause_file(settings).touch()
    except OSError as error:
        raise CommandError(f"cannot record the pause in ENDPOINTSYNC_LUA_DIR: {error}") from error
    if problems := asyncio.run(_pause(settings)):
        raise CommandError(f"paused, but it may take a lease to show: {'; '.join(problems)}")
    print("Paused. nginx is on the controller's lists until `endpointsync resume`.", flush=True)
    show(asyncio.run(_after_the_pause(settings)), False, iter)
    return 0


async def _is_in_effect(settings: LocalSettings, plane: dict[str, Any]) -> bool:
    """Whether nginx has every list that this plane of the sidecar's status should give it."""
    if plane["pending"]:
        return False
    if not plane["holding"]:  # a healthy sidecar without the lease is in shadow mode
        return True
    # For up to a second after a pause, the sidecar may not know that its lease has ended. Each end
    # of a lease by `pause` moves nginx's epoch.
    state = await Channel(plane["url"], settings.lua_dir).call("state")
    return bool(state.epoch == plane["nginx"]["epoch"])


async def _resumed(settings: LocalSettings) -> str:
    """Waits a few seconds for nginx to have the sidecar's lists again, and returns what to
    print."""
    deadline = time.monotonic() + _RESUME_SECONDS
    while True:
        try:
            status = await ask(settings, "status", _RESUME_SECONDS)
            planes = status["planes"].values()
            if status["healthy"] and all([await _is_in_effect(settings, each) for each in planes]):
                return f"Resumed in mode {status['mode']}."
        except (CommandError, NginxError) as error:
            return f"Resumed, but {error}"
        if status["mode"] == "off" or time.monotonic() > deadline:
            return f"Resumed, but not yet in effect: {status['problem'] or 'still pushing'}"
        await asyncio.sleep(_POLL_SECONDS)
        # /status looks at every backend, which would take time from the pushes that this waits for.
        while (left := deadline - time.monotonic()) > 0 and await is_unhealthy(settings, left):
            await asyncio.sleep(_POLL_SECONDS)


def resume(settings: LocalSettings) -> int:
    try:
        pause_file(settings).unlink(missing_ok=True)
    except OSError as error:
        raise CommandError(f"cannot lift the pause in ENDPOINTSYNC_LUA_DIR: {error}") from error
    print(asyncio.run(_resumed(settings)))
    return 0
