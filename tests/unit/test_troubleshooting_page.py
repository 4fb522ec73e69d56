"""docs/troubleshooting.md has a heading for each health message and each check of `doctor`.

The texts are read from the product's source, because no one run shows them all. In a text and in a
heading, "…" stands for a part that varies.
"""

import ast
import re

from endpointsync.model.reasons import MEANING, Reason
from tests.lab import ROOT

SOURCES = {path: ast.parse(path.read_text()) for path in ROOT.glob("endpointsync/**/*.py")}
NODES = [node for tree in SOURCES.values() for node in ast.walk(tree)]
# The health message passes on whatever is assigned to these names, or given to these calls.
ERROR_NAMES = {"idle_because", "error", "_post_error", "BEHIND"}
ERROR_CALLS = {"NginxError", "ApiError", "distrust", "_distrust", "_set_stale"}
# `doctor` shows the first as its reason for skipping a check. The second never reaches the health
# message, because only the counting of requests reads counts.
NOT_A_HEALTH_MESSAGE = {
    "the controller's --configmap is not known",
    "cannot read nginx's counts: …",
}


def section(title):
    page = (ROOT / "docs/troubleshooting.md").read_text()
    return page.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def headings(title):
    return set(re.findall(r"^### (.+)$", section(title), re.MULTILINE))


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def texts(node):
    """Returns the string literals that an expression can evaluate to."""
    match node:
        case ast.Constant(str(text)):
            return [text]
        case ast.JoinedStr(parts):
            return ["".join(getattr(p, "value", "") if texts(p) else "…" for p in parts)]
        case ast.IfExp(_, body, orelse):
            return texts(body) + texts(orelse)
    return []


def expressions_that_become_messages():
    for node in ast.walk(SOURCES[ROOT / "endpointsync/api/health.py"]):
        if isinstance(node, ast.Return):
            yield node.value
    for node in NODES:
        if isinstance(node, ast.Assign) and name_of(node.targets[0]) in ERROR_NAMES:
            yield node.value
        elif isinstance(node, ast.Call) and name_of(node.func) in ERROR_CALLS:
            # The first argument of an NginxError is its cause, and the message follows.
            yield from node.args[name_of(node.func) == "NginxError" :]
        elif isinstance(node, ast.FunctionDef):
            yield from expressions_of_function(node)


def expressions_of_function(function):
    """Some functions build an error's text in a variable first. `failing_withheld` returns the one
    message that `status` adds to the sidecar's own."""
    inside = list(ast.walk(function))
    makes_error = any(isinstance(n, ast.Call) and name_of(n.func) in ERROR_CALLS for n in inside)
    for node in inside:
        is_message = isinstance(node, ast.Assign) and name_of(node.targets[0]) == "message"
        is_addition = isinstance(node, ast.Return) and function.name == "failing_withheld"
        if is_addition or (is_message and makes_error):
            yield node.value


def health_messages():
    found = {text for each in expressions_that_become_messages() for text in texts(each)}
    found |= {f"…: {MEANING[reason]}" for reason in (Reason.NO_ROOM, Reason.REJECTED)}
    found |= {"no permission to …"}  # `refusal` puts this together from two parts.
    return {text for text in found - NOT_A_HEALTH_MESSAGE if re.search("[a-z]{2}", text)}


def test_each_health_message_has_a_heading_and_each_heading_a_message():
    titles, messages = headings("Health messages"), health_messages()
    # The failures of requests to the API server share one heading, with a table of their endings.
    of_the_api = {each for each in messages if re.match(r"cannot (…|\w+ …): |… …: HTTP ", each)}
    table = section("Health messages").partition("### cannot …\n")[2].partition("\n### ")[0]
    for ending in (each.partition(": ")[2] for each in of_the_api):
        assert f"`{ending.removesuffix(' …: …')}`" in table or not re.search("[a-zA-Z]", ending)
    assert of_the_api
    assert titles == messages - of_the_api | {"cannot …"}


def test_each_check_of_doctor_has_a_heading_and_each_heading_a_check():
    names = {"http module", "stream module"}  # These two are named after the plane.
    for node in NODES:
        if isinstance(node, ast.Call) and name_of(node.func) in ("check", "Check") and node.args:
            names.update(texts(node.args[0]))
    assert headings("Checks of doctor") == names
