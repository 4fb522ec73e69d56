"""The command line. Exit status: 0 for success, 1 for failure, 2 for bad arguments or settings."""

import argparse
import importlib
import os
import signal
import sys
from typing import Any

from endpointsync.commands import CommandError

# All else is imported where it is needed. The supervisor, the probe and the commands must stay
# small, because they count towards the sidecar's memory limit.
_CHEAP_MODULES = ("query", "doctor", "pause", "wait")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(importlib.import_module("importlib.metadata").version("endpointsync"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="endpointsync",
        description="Keeps the pod addresses in ingress-nginx current.",
        epilog="Settings come from environment variables that start with ENDPOINTSYNC_.",
    )
    parser.add_argument(
        "--version",
        action=_ShowVersion,
        nargs=0,
        dest=argparse.SUPPRESS,
        help="show the version and exit",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, module: str, summary: str, json: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(module=module)
        if json:
            command.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        return command

    backend = "a backend's name: <namespace>-<service>-<port>"
    add("run", "run", "run the sidecar")
    add("started", "started", "the startup probe: exits 0 once the sidecar has loaded")
    add("install", "install", "write the Lua module into the directory that the controller mounts")
    add("status", "query", "show the sidecar's state; exits 1 unless it is healthy", json=True)
    add("diff", "query", "show where the controller's lists differ from ours", json=True)
    explain = add("explain", "query", "show how a backend came by its list", json=True)
    explain.add_argument("backend", metavar="BACKEND", help=backend)
    add("doctor", "doctor", "check the installation, and give the fix for each failure", json=True)
    add("pause", "pause", "put nginx back on the controller's lists at once")
    add("resume", "pause", "end a pause")
    wait = add("wait", "wait", "wait until an address is in or out of a backend on this replica")
    wait.add_argument("backend", metavar="BACKEND", help=backend)
    wait.add_argument("address", metavar="ADDRESS", help="a pod's IP address")
    wait.add_argument("state", choices=("in", "out"), type=str.lower)
    wait.add_argument("--timeout", type=float, default=30, help="in seconds (default: 30)")
    helm = add(
        "helm-values", "helm", "print your Helm values for ingress-nginx with ours merged in"
    )
    helm.add_argument("files", metavar="FILE", nargs="*", help="your values; - is standard input")
    helm.add_argument("--image", help="the endpointsync image; needed the first time")
    helm.add_argument(
        "--sidecar",
        dest="kind",
        choices=("native", "plain"),
        help="native (the default) needs Kubernetes 1.29",
    )
    helm.add_argument(
        "--stream", action="store_true", help="cover TCP and UDP; implied by tcp or udp values"
    )
    helm.add_argument("--metrics", action="store_true", help="open /metrics on the pod's address")
    helm.add_argument(
        "--mode",
        choices=("enforce", "shadow", "off"),
        type=str.lower,
        help="the mode in the pod spec; a live setting overrides it",
    )
    helm.add_argument(
        "--path",
        dest="paths",
        metavar="PATH",
        action="append",
        help="which values to change, as a refusal lists them; may be repeated",
    )
    helm.add_argument("--remove", action="store_true", help="take endpointsync out again")
    return parser


def _complain(error: Exception) -> None:
    for line in str(error).splitlines():
        print(f"endpointsync: {line}", file=sys.stderr)


def _execute(module: str, command: str, arguments: dict[str, Any]) -> int:
    from endpointsync.config import local
    from endpointsync.support import logs

    logs.configure()
    found = local.recall(os.environ) if module in _CHEAP_MODULES else None
    if found is None:
        from endpointsync.config import settings

        try:
            found = settings.from_environment(os.environ)
        except settings.SettingsError as error:
            _complain(error)
            return 2
        logs.set_level(found[0].log_level)
        if command == "run":
            local.save(*found, os.environ)
    loaded, warnings = found
    for warning in warnings:
        logs.warning(warning)
    run = getattr(importlib.import_module(f"endpointsync.commands.{module}"), command)
    return int(run(loaded, **arguments))


def main() -> int:
    # The kernel drops a signal to a container's first process until that has a handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    arguments = vars(_parser().parse_args())
    command, module = arguments.pop("command").replace("-", "_"), arguments.pop("module")
    try:
        if command == "run":
            from endpointsync.runtime.supervisor import Supervisor

            return Supervisor(lambda link: _execute(module, command, {"link": link})).run()
        if command == "started":
            from endpointsync.commands.started import started
            from endpointsync.config.local import lua_dir

            return started(lua_dir(os.environ))
        return _execute(module, command, arguments)
    except CommandError as error:
        _complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
