"""The entry point of `endpointsync`: parses the arguments, loads the settings and runs a command.

The exit status is 0 for success, 1 for failure, and 2 for bad arguments or settings.

Most modules are imported only where they are needed. The supervisor, the startup probe and the
commands run in the sidecar's container and count towards its memory limit, so they must stay small.
"""

import importlib
import os
import signal
import sys
from typing import Any

from endpointsync.commands import CommandError
from endpointsync.commands.arguments import COMMANDS, make_parser

# These commands only need to reach the sidecar or nginx. They use the settings that the sidecar has
# saved, if they can, which spares them the import of pydantic.
_CHEAP_MODULES = (
    "status",
    "diff",
    "doctor",
    "backends",
    "explain",
    "history",
    "report",
    "pause",
    "wait",
)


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
    # On a workstation there is no sidecar to ask, so the user is pointed to `fleet`, which has all
    # of these commands except `wait`.
    if module in _CHEAP_MODULES and command != "wait":
        from endpointsync.commands.workstation import refuse_without_a_sidecar

        refuse_without_a_sidecar(loaded, command)
    run = getattr(importlib.import_module(f"endpointsync.commands.{module}"), command)
    return int(run(loaded, **arguments))


def main() -> int:
    # The kernel drops a signal to a container's first process unless that has a handler for it. But
    # it keeps a blocked signal. So the image starts Python with SIGTERM blocked, and it is
    # unblocked here once there is a handler. Otherwise an early SIGTERM would be lost.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    if sys.argv[1:2] == ["fleet"]:  # `fleet` has its own parser, and needs no settings.
        return int(importlib.import_module("endpointsync.tools.fleet").main(sys.argv[2:]))
    options = make_parser().parse_args()
    arguments = dict(vars(options))
    command = arguments.pop("command")
    module = COMMANDS[command].module
    try:
        if command == "run":
            from endpointsync.runtime.supervisor import Supervisor

            return Supervisor(lambda link: _execute(module, command, {"link": link})).run()
        if command == "started":
            from endpointsync.commands.started import started
            from endpointsync.config.local import lua_dir

            return started(lua_dir(os.environ))
        if command == "helm-values":  # It edits Helm values, and needs no settings.
            tool = importlib.import_module("endpointsync.tools.helm.command")
            return int(tool.helm_values(options))
        return _execute(module, command, arguments)
    except CommandError as error:
        _complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
