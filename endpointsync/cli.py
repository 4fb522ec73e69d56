"""The command line. Exit status: 0 for success, 1 for failure, 2 for bad arguments or settings."""

import importlib
import os
import signal
import sys
from typing import Any

from endpointsync.commands import CommandError
from endpointsync.commands.arguments import make_parser

# All else is imported where it is needed. The supervisor, the probe and the commands must stay
# small, because they count towards the sidecar's memory limit.
_CHEAP_MODULES = ("query", "doctor", "backends", "explain", "history", "report", "pause", "wait")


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
    if module in _CHEAP_MODULES and command != "wait":  # `fleet` has all of them but this one
        from endpointsync.commands.workstation import refuse_without_a_sidecar

        refuse_without_a_sidecar(loaded, command)
    run = getattr(importlib.import_module(f"endpointsync.commands.{module}"), command)
    return int(run(loaded, **arguments))


def main() -> int:
    # The kernel drops a signal to a container's first process until that has a handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    # It keeps one that is blocked, so the image blocks it until here.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    if sys.argv[1:2] == ["fleet"]:  # it has its own arguments, and no settings
        return int(importlib.import_module("endpointsync.tools.fleet").main(sys.argv[2:]))
    options = make_parser().parse_args()
    arguments = dict(vars(options))
    command, module = arguments.pop("command").replace("-", "_"), arguments.pop("module")
    try:
        if command == "run":
            from endpointsync.runtime.supervisor import Supervisor

            return Supervisor(lambda link: _execute(module, command, {"link": link})).run()
        if command == "started":
            from endpointsync.commands.started import started
            from endpointsync.config.local import lua_dir

            return started(lua_dir(os.environ))
        if command == "helm_values":  # it has no settings either
            tool = importlib.import_module("endpointsync.tools.helm.command")
            return int(tool.helm_values(options))
        return _execute(module, command, arguments)
    except CommandError as error:
        _complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
