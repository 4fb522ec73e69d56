"""Parses the command line of `endpointsync fleet`, and builds the one that it runs in the sidecar
of each ingress-nginx pod (each *replica*)."""

import argparse

from endpointsync.commands.arguments import TIMES, add_filters, add_version
from endpointsync.config.duration import parse_timeout

_LONGEST_TIMEOUT = 3600
_WHAT = "a host, namespace/service, a pod's address or a backend"
# For each command: its summary, and the arguments of its example.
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
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    return parser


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
    commands = {
        name: subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example:\n  {program} {name}{example} -n ingress-nginx",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            parents=[_common()],
        )
        for name, (summary, example) in _COMMANDS.items()
    }
    commands["explain"].add_argument("what", metavar="WHAT", type=_name, help=_WHAT)
    for name in ("backends", "history"):
        commands[name].add_argument("what", metavar="WHAT", type=_name, nargs="?", help=_WHAT)
    add_filters(commands["backends"])
    commands["backends"].add_argument(
        "--of", metavar="NAMESPACE", type=_name, help="only the backends of this namespace"
    )
    for name in ("history", "report"):
        commands[name].add_argument("--since", type=_name, metavar="TIME", help=TIMES)
        commands[name].add_argument("--until", type=_name, metavar="TIME", help="(default: now)")
    commands["pause"].add_argument(
        "--dry-run", action="store_true", help="only say what a pause would do"
    )
    defaults = argparse.Namespace(
        namespace=None, selector=None, context=None, kubeconfig=None, timeout=30.0, as_json=False
    )
    return parser.parse_args(argv, defaults)


def for_replica(options: argparse.Namespace) -> list[str]:
    """Returns the arguments for `endpointsync` in a sidecar. `--of` becomes `--namespace` there,
    because in `fleet` that flag already names the controller's namespace."""
    words = [options.command]
    if what := getattr(options, "what", None):
        words.append(what)
    for name in ("since", "until", "state", "of"):
        if value := getattr(options, name, None):
            words += ["--namespace" if name == "of" else f"--{name}", value]
    for name in ("dry_run", "empty", "failing", "differing"):
        if getattr(options, name, False):
            words.append(f"--{name.replace('_', '-')}")
    if options.command not in ("pause", "resume"):
        words.append("--json")
    return words
