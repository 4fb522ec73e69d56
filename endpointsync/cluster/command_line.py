"""Reads the ingress-nginx controller's flags from the spec of its container.

The flags tell which namespace, Ingress class and ConfigMaps the controller uses. They usually stand
in `args`, but some installs start the controller through `sh -c`, or put variables in the flags.
Nothing is executed here. A variable whose value the pod's spec does not show stays as it is
written, so the caller can tell an unknown value by its `$`.
"""

import itertools
import re
import shlex
from typing import Any, NamedTuple

_PROGRAM = "nginx-ingress-controller"
_KUBERNETES_VARIABLE = r"\$\(([^)]+)\)"
_SHELL_VARIABLE = r"\$\{(\w+)\}|\$(\w+)"
_SCRIPT_OPTION = re.compile(r"-[a-z]*c[a-z]*")
_OPERATORS = ";&|<>\n"


class CommandLine(NamedTuple):
    flags: dict[str, str]
    # False if a script or a variable that we cannot see may add more flags. A flag that is absent
    # then need not have its default.
    is_complete: bool


def _words(container: Any) -> list[str]:
    return [*(container.get("command") or ()), *(container.get("args") or ())]


def names_the_program(container: Any) -> bool:
    """Whether the container's command or arguments mention the controller's binary."""
    return any(re.search(rf"{_PROGRAM}([\s\"']|$)", word) for word in _words(container))


def _expand(pattern: str, text: str, values: dict[str, str]) -> str:
    return re.sub(pattern, lambda found: values.get(found[found.lastindex or 0], found[0]), text)


def _variables(pod: Any, container: Any) -> dict[str, str]:
    """Returns the environment variables whose values the pod's spec shows: literal ones, and the
    pod's name and namespace."""
    values: dict[str, str] = {}
    for variable in container.get("env") or ():
        path = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        if path in ("metadata.name", "metadata.namespace"):
            values[variable["name"]] = pod["metadata"][path.removeprefix("metadata.")]
        elif "valueFrom" not in variable:
            text = variable.get("value", "")
            values[variable["name"]] = _expand(_KUBERNETES_VARIABLE, text, values)
    return values


def _in_script(script: str, arguments: list[str], values: dict[str, str]) -> list[str]:
    """Returns the words of the command in a shell script that starts the controller. Returns no
    words unless there is exactly one such command. `arguments` is what "$@" stands for."""
    script = re.sub(r"(^|\s)#.*", r"\1", script).replace("\\\n", "")
    assigned = re.findall(r"(?:^|[\s;])(\w+)=", script)
    script = _expand(
        _SHELL_VARIABLE, script, {k: v for k, v in values.items() if k not in assigned}
    )
    lexer = shlex.shlex(script, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    try:
        tokens = list(lexer)
    except ValueError:  # The script has quoting that shlex cannot follow.
        return []
    if any(token.endswith(_PROGRAM) for token in arguments) and "$@" in tokens:
        return arguments  # The script is like: setup && exec "$@"
    starts = [index for index, token in enumerate(tokens) if token.endswith(_PROGRAM)]
    if len(starts) != 1:
        return []
    words = []
    for token in itertools.takewhile(lambda t: not t or t.strip(_OPERATORS), tokens[starts[0] :]):
        words += arguments if token == "$@" else [token]
    return words


def read(pod: Any, container: Any) -> CommandLine:
    values = _variables(pod, container)
    words = [_expand(_KUBERNETES_VARIABLE, word, values) for word in _words(container)]
    # Without a `command`, the image's entry point is taken to pass the flags to the controller.
    is_direct = not container.get("command") and (not words or words[0].startswith("--"))
    for index, word in enumerate(words[:-1]):
        if word.endswith(_PROGRAM):
            break
        in_shell = any(each.endswith("sh") for each in words[:index])
        if in_shell and _SCRIPT_OPTION.fullmatch(word):  # sh -c SCRIPT NAME ARGUMENT...
            words = _in_script(words[index + 1], words[index + 3 :], values)
            break

    flags = {}
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word.startswith("--") and word != "--":
            name, equals, value = word[2:].partition("=")
            has_value = not following.startswith("-")
            flags[name] = value if equals else following if has_value else "true"
    is_visible = is_direct or any(word.endswith(_PROGRAM) for word in words)
    has_variable = any(word.startswith(("$", "`")) for word in words)
    return CommandLine(flags, is_visible and not has_variable)
