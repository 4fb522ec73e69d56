"""Declares the commands of `endpointsync` and their arguments, in the table `COMMANDS`.

Each flag is declared only here. `endpointsync fleet`, which runs a command in every ingress-nginx
pod, builds its own parser from the same table, so it accepts a new flag and passes it on.
"""

import argparse
import importlib
import re
from typing import Any, NamedTuple

from endpointsync.config.duration import parse_timeout

# The parts of a container image's name are an optional registry, a path, a tag and a digest.
_PATH_PART = r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*"
_REGISTRY = r"([A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(:\d+)?"
_IMAGE = rf"({_REGISTRY}/)?{_PATH_PART}(/{_PATH_PART})*(:\w[\w.-]{{0,127}})?(@\w+:[0-9a-f]{{32,}})?"


class Argument:
    """A flag or a positional argument. It takes what argparse's `add_argument` takes."""

    def __init__(self, *names: str, **options: Any) -> None:
        self.names, self.options = names, options
        # The attribute in which argparse stores the value. The long flag must be the last name.
        self.dest: str = options.get("dest", names[-1].lstrip("-").replace("-", "_"))


class Command(NamedTuple):
    module: str  # The module that runs the command. It is in this folder or in tools/.
    summary: str
    example: str = ""  # The arguments of the example in the command's help.
    arguments: tuple[Argument, ...] = ()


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


def _switch(flag: str, help: str, **options: Any) -> Argument:
    """Declares a flag that takes no value."""
    return Argument(flag, action="store_true", help=help, **options)


def _period(default_length: str) -> tuple[Argument, ...]:
    times = "how long ago, such as 90s, 15m or 1d; a time in UTC, such as 14:02; or RFC 3339"
    since = f"{times} (default: {default_length} before --until)"
    return (
        Argument("--since", default="", metavar="TIME", help=since),
        Argument("--until", default="", metavar="TIME", help="(default: now)"),
    )


JSON = _switch("--json", "print JSON", dest="as_json")
NAMESPACE = Argument("-n", "--namespace", default="", help="only those of this namespace")
_WHAT_HELP = "a backend, a host or URL, namespace/service or a pod's address"
_WHAT = Argument("what", metavar="WHAT", help=_WHAT_HELP)
_OPTIONAL_WHAT = Argument("what", metavar="WHAT", nargs="?", default="", help=_WHAT_HELP)
_BACKEND_FILTERS = (
    NAMESPACE,
    Argument("--state", choices=("held", "observed", "controller"), type=str.lower),
    _switch("--empty", "only those without a ready pod"),
    _switch("--failing", "only those that are empty, or whose pods have lately failed requests"),
    _switch("--differing", "only those whose list is not the controller's"),
)
_WAIT_ARGUMENTS = (
    Argument(
        "backend",
        metavar="BACKEND",
        nargs="?",
        help="<namespace>-<service>-<port>; without it, every backend",
    ),
    Argument("address", metavar="ADDRESS", help="a pod's IP address"),
    Argument("state", choices=("in", "out"), type=str.lower),
    Argument(
        "--timeout",
        type=_timeout,
        default=30,
        metavar="DURATION",
        help="such as 90s or 2m (default: 30s)",
    ),
    Argument("--replicas", choices=("all",), type=str.lower, help="not only this one"),
)
_HELM_VALUES_ARGUMENTS = (
    Argument(
        "files",
        metavar="FILE",
        nargs="*",
        default=["-"],
        help="your values; - or no FILE is standard input",
    ),
    Argument("--image", type=_image, help="the endpointsync image; needed the first time"),
    Argument(
        "--sidecar",
        dest="kind",
        choices=("native", "plain"),
        help="native (the default) needs Kubernetes 1.29",
    ),
    _switch("--stream", "cover TCP and UDP; implied by tcp or udp values"),
    _switch("--metrics", "open /metrics on the pod's address"),
    Argument(
        "--mode",
        choices=("enforce", "shadow", "off"),
        type=str.lower,
        help="the mode in the pod spec, shadow at first; a live setting overrides it",
    ),
    Argument(
        "--path",
        dest="paths",
        metavar="PATH",
        action="append",
        default=[],
        help="which values to change, as a refusal lists them; may be repeated",
    ),
    _switch("--remove", "take endpointsync out again"),
)
COMMANDS = {
    "run": Command("run", "run the sidecar"),
    "started": Command("started", "the startup probe: exits 0 once the sidecar has loaded"),
    "install": Command(
        "install", "write the Lua module into the directory that the controller mounts"
    ),
    "status": Command(
        "status", "show the sidecar's state; exits 1 unless it is healthy", "--json", (JSON,)
    ),
    "doctor": Command(
        "doctor", "check the installation, and give the fix for each failure", "", (JSON,)
    ),
    "diff": Command("diff", "show where the controller's lists differ from ours", "", (JSON,)),
    "backends": Command(
        "backends",
        "list the backends, or find the failing ones",
        "--failing -n shop",
        (JSON, _OPTIONAL_WHAT, *_BACKEND_FILTERS),
    ),
    "explain": Command(
        "explain",
        "show why a backend fails, and how it came by its list",
        "www.example.com",
        (JSON, _WHAT),
    ),
    "history": Command(
        "history",
        "show the pods that came and went, and when",
        "shop/web --since 2h",
        (JSON, _OPTIONAL_WHAT, *_period("15m")),
    ),
    "report": Command(
        "report", "sum up what the controller's lag has cost", "--since 24h", (JSON, *_period("1h"))
    ),
    "pause": Command(
        "pause",
        "put nginx back on the controller's lists at once",
        "--dry-run",
        (_switch("--dry-run", "only say which backends would fall back"),),
    ),
    "resume": Command("pause", "end a pause"),
    "wait": Command(
        "wait",
        "wait until an address is in or out",
        "192.0.2.7 out --replicas all",
        _WAIT_ARGUMENTS,
    ),
    # `fleet` is here only to appear in the help, because it has a parser of its own.
    "fleet": Command("fleet", "run a command on every replica, from your own machine", "status"),
    "helm-values": Command(
        "helm",
        "print your Helm values for ingress-nginx with ours merged in",
        "values.yaml --image registry.example.com/endpointsync:0.4.0 --mode shadow",
        _HELM_VALUES_ARGUMENTS,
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


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="endpointsync",
        description="Keeps the pod addresses in ingress-nginx current.",
        epilog="Settings come from environment variables that start with ENDPOINTSYNC_.",
    )
    add_version(parser)
    group = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = group.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog=f"example: endpointsync {name} {command.example}".rstrip(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for argument in command.arguments:
            subparser.add_argument(*argument.names, **argument.options)
    return parser
