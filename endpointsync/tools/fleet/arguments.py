"""Parses the command line of `endpointsync fleet`, and builds the one that it runs in the sidecar
of each ingress-nginx pod (each *replica*).

A command takes the same arguments as in the pod. They come from the table in commands/arguments.py.
"""

import argparse

from endpointsync.commands.arguments import COMMANDS, JSON, NAMESPACE, Argument, add_version
from endpointsync.config.duration import parse_timeout

_LONGEST_TIMEOUT = 3600
# In `fleet`, `--namespace` names the controller's namespace, as it does in kubectl. So the flag
# that filters backends by their namespace has another name here than in the pod.
_OF = Argument("--of", metavar="NAMESPACE", help="only the backends of this namespace")
# The commands that `fleet` offers. Each has its summary, and the arguments of its example.
_COMMANDS = {
    "status": ("show each replica's mode and health", ""),
    "doctor": ("check each replica's installation, and give the fix for each failure", ""),
    "diff": ("show where each controller's lists differ from ours", ""),
    "backends": ("list the backends, or find the failing ones", " --failing"),
    "explain": ("show how a backend came by its list on each replica", " shop/web"),
    "history": ("show the changes, and when each controller caught up", " shop/web --since 15m"),
    "report": ("sum up what the controllers' lag has cost", " --since 1h"),
    "pause": ("put every nginx back on its controller's lists at once", " --dry-run"),
    "resume": ("end a pause on every replica", ""),
}


def _name(text: str) -> str:
    """Refuses a value that is empty or looks like a flag. kubectl treats an empty value as its
    default, so an unset shell variable could otherwise send the command to the wrong cluster."""
    if not text.strip() or text.startswith("-"):
        raise argparse.ArgumentTypeError("must not be empty or start with a dash")
    return text


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := parse_timeout(text)) <= _LONGEST_TIMEOUT:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        "must be a duration such as 30, 30s or 2m, above 0 and at most 1h"
    )


def _common() -> argparse.ArgumentParser:
    """Returns a parser for the flags that, as in kubectl, may come before or after the command.

    They have no defaults here, because the command's own parser would then overwrite a flag that
    came before the command with its default. `parse` supplies the defaults.
    """
    parser = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    parser.add_argument(
        "-n", "--namespace", type=_name, help="the controller's (default: the context's)"
    )
    parser.add_argument("-l", "--selector", type=_name, help="only the replicas with these labels")
    parser.add_argument("--context", type=_name, help="as for kubectl")
    parser.add_argument("--kubeconfig", type=_name, metavar="FILE", help="as for kubectl")
    parser.add_argument(
        "--timeout", type=_seconds, metavar="DURATION", help="for each replica (default: 30s)"
    )
    parser.add_argument(*JSON.names, **JSON.options)
    return parser


def _passed_on(command: str) -> list[tuple[Argument, Argument]]:
    """Returns the arguments that `fleet` passes on, each as `fleet` takes it and as the pod does.
    `--json` is not among them, because it decides only how `fleet` prints the merged answer."""
    in_pod = (each for each in COMMANDS[command].arguments if each is not JSON)
    return [(_OF if each is NAMESPACE else each, each) for each in in_pod]


def _add(parser: argparse.ArgumentParser, argument: Argument) -> None:
    """Adds one of the pod's arguments. If its value is free text, `_name` checks it, because the
    pod would take a value with a leading dash for a flag."""
    options = argument.options
    if "action" not in options and "type" not in options:
        # argparse would check the pod's default too, which is the empty string.
        options = options | {"type": _name, "default": None}
    parser.add_argument(*argument.names, **options)


def parse(argv: list[str], program: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=program,
        description="Runs a command on every replica through kubectl, and merges the answers. Exits"
        " 1 if a replica gives no answer, is not well, or disagrees with the others.",
        epilog=f"example: {program} status -n ingress-nginx",
        parents=[_common()],
    )
    add_version(parser)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, example) in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example:\n  {program} {name}{example} -n ingress-nginx",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            parents=[_common()],
        )
        for argument, _ in _passed_on(name):
            _add(subparser, argument)
    defaults = argparse.Namespace(
        namespace=None, selector=None, context=None, kubeconfig=None, timeout=30.0, as_json=False
    )
    return parser.parse_args(argv, defaults)


def for_replica(options: argparse.Namespace) -> list[str]:
    """Returns the arguments for `endpointsync` in a sidecar. They ask for JSON if the command can
    print it."""
    words = [options.command]
    for in_fleet, in_pod in _passed_on(options.command):
        name = in_pod.names[-1]
        value = getattr(options, in_fleet.dest)
        if value is True:
            words.append(name)
        elif value:
            words += [name, value] if name.startswith("-") else [value]
    if JSON in COMMANDS[options.command].arguments:
        words.append("--json")
    return words
