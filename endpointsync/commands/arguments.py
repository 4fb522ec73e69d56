"""Declares the commands of `endpointsync` and their arguments.

The parser also sets `module`, the name of the module that runs the chosen command. That is in this
folder or, for `fleet` and `helm-values`, in tools/. `fleet` is here only to appear in the help,
because it has a parser of its own.
"""

import argparse
import importlib
import re

from endpointsync.config.duration import parse_timeout

_WHAT = "a backend, a host or URL, namespace/service or a pod's address"
TIMES = "how long ago, such as 90s, 15m or 1d; a time in UTC, such as 14:02; or RFC 3339"
# The parts of a container image's name are an optional registry, a path, a tag and a digest.
_PATH_PART = r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*"
_REGISTRY = r"([A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(:\d+)?"
_IMAGE = rf"({_REGISTRY}/)?{_PATH_PART}(/{_PATH_PART})*(:\w[\w.-]{{0,127}})?(@\w+:[0-9a-f]{{32,}})?"
# For each command: the module that runs it, its summary, and the arguments of its example.
_COMMANDS = {
    "run": ("run", "run the sidecar", ""),
    "started": ("started", "the startup probe: exits 0 once the sidecar has loaded", ""),
    "install": (
        "install",
        "write the Lua module into the directory that the controller mounts",
        "",
    ),
    "status": ("status", "show the sidecar's state; exits 1 unless it is healthy", "--json"),
    "doctor": ("doctor", "check the installation, and give the fix for each failure", ""),
    "diff": ("diff", "show where the controller's lists differ from ours", ""),
    "backends": ("backends", "list the backends, or find the failing ones", "--failing -n shop"),
    "explain": (
        "explain",
        "show why a backend fails, and how it came by its list",
        "www.example.com",
    ),
    "history": ("history", "show the pods that came and went, and when", "shop/web --since 2h"),
    "report": ("report", "sum up what the controller's lag has cost", "--since 24h"),
    "pause": ("pause", "put nginx back on the controller's lists at once", "--dry-run"),
    "resume": ("pause", "end a pause", ""),
    "wait": ("wait", "wait until an address is in or out", "192.0.2.7 out --replicas all"),
    "fleet": ("fleet", "run a command on every replica, from your own machine", "status"),
    "helm-values": (
        "helm",
        "print your Helm values for ingress-nginx with ours merged in",
        "values.yaml --image registry.example.com/endpointsync:0.3.0 --mode shadow",
    ),
}


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(importlib.import_module("endpointsync.support.version").full())
        parser.exit()


def add_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--version",
        action=_ShowVersion,
        nargs=0,
        dest=argparse.SUPPRESS,
        help="show the version and exit",
    )


def _timeout(text: str) -> float:
    try:
        return parse_timeout(text)
    except ValueError:
        raise argparse.ArgumentTypeError("must be a duration such as 30, 30s or 2m") from None


def _image(text: str) -> str:
    """Checks the name of a container image. A name with a template's variable, as in ${TAG}, passes
    unchecked, because its final text is not known yet."""
    if re.search(r"\$\{|\{\{", text) or re.fullmatch(_IMAGE, text, re.ASCII):
        return text
    raise argparse.ArgumentTypeError(
        f"{text!r} is not an image's name, such as registry.example.com/endpointsync:TAG;"
        " that has no https://, a path in lower case, and no empty part, as from an unset variable"
    )


def add_filters(backends: argparse.ArgumentParser) -> None:
    """Adds the filters that `backends` and `fleet backends` share."""
    backends.add_argument("--state", choices=("held", "observed", "controller"), type=str.lower)
    for flag, those in (
        ("--empty", "without a ready pod"),
        ("--failing", "that are empty, or whose pods have lately failed requests"),
        ("--differing", "whose list is not the controller's"),
    ):
        backends.add_argument(flag, action="store_true", help=f"only those {those}")


def _read_only_commands(commands: dict[str, argparse.ArgumentParser]) -> None:
    """Adds the arguments of the commands that only ask the sidecar and print its answer."""
    for name in ("status", "doctor", "diff", "backends", "explain", "history", "report"):
        commands[name].add_argument(
            "--json", dest="as_json", action="store_true", help="print JSON"
        )
    commands["explain"].add_argument("backend", metavar="WHAT", help=_WHAT)
    for name in ("backends", "history"):
        commands[name].add_argument("what", metavar="WHAT", nargs="?", default="", help=_WHAT)
    for name, default in (("history", "15m"), ("report", "1h")):
        since = f"{TIMES} (default: {default} before --until)"
        commands[name].add_argument("--since", default="", metavar="TIME", help=since)
        commands[name].add_argument("--until", default="", metavar="TIME", help="(default: now)")
    backends = commands["backends"]
    backends.add_argument("-n", "--namespace", default="", help="only those of this namespace")
    add_filters(backends)


def _wait(wait: argparse.ArgumentParser) -> None:
    backend = "<namespace>-<service>-<port>; without it, every backend"
    wait.add_argument("backend", metavar="BACKEND", nargs="?", help=backend)
    wait.add_argument("address", metavar="ADDRESS", help="a pod's IP address")
    wait.add_argument("state", choices=("in", "out"), type=str.lower)
    wait.add_argument(
        "--timeout",
        type=_timeout,
        default=30,
        metavar="DURATION",
        help="such as 90s or 2m (default: 30s)",
    )
    wait.add_argument("--replicas", choices=("all",), type=str.lower, help="not only this one")


def _helm_values(helm: argparse.ArgumentParser) -> None:
    values = "your values; - or no FILE is standard input"
    helm.add_argument("files", metavar="FILE", nargs="*", default=["-"], help=values)
    helm.add_argument("--image", type=_image, help="the endpointsync image; needed the first time")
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
        help="the mode in the pod spec, shadow at first; a live setting overrides it",
    )
    helm.add_argument(
        "--path",
        dest="paths",
        metavar="PATH",
        action="append",
        default=[],
        help="which values to change, as a refusal lists them; may be repeated",
    )
    helm.add_argument("--remove", action="store_true", help="take endpointsync out again")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="endpointsync",
        description="Keeps the pod addresses in ingress-nginx current.",
        epilog="Settings come from environment variables that start with ENDPOINTSYNC_.",
    )
    add_version(parser)
    group = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {}
    for name, (module, summary, example) in _COMMANDS.items():
        commands[name] = group.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example: endpointsync {name} {example}".rstrip(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        commands[name].set_defaults(module=module)
    _read_only_commands(commands)
    _wait(commands["wait"])
    _helm_values(commands["helm-values"])
    commands["pause"].add_argument(
        "--dry-run", action="store_true", help="only say which backends would fall back"
    )
    return parser
