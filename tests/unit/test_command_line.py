"""The controller's flags, however its container starts it."""

import pytest

from endpointsync.cluster import command_line

POD = {"metadata": {"name": "own", "namespace": "edge"}}
ENV = [
    {"name": "NS", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
    {"name": "MORE", "value": "--a=edge --b"},
    {"name": "SECRET", "valueFrom": {"secretKeyRef": {}}},
]
PROGRAM = "/nginx-ingress-controller"


def read(*command):
    return command_line.read(POD, {"command": list(command), "env": ENV})


@pytest.mark.parametrize(
    "command",
    [
        [PROGRAM, "--a", "$(NS)", "--b"],
        ["dumb-init", "-c", "--", PROGRAM, "--a=edge", "--b"],
        ["sh", "-c", f"exec {PROGRAM} --a=$NS --b"],
        ["bash", "-ec", f'setup --c # it\'s first\n{PROGRAM} \\\n  --a "${{NS}}" --b\nafter --d'],
        ["sh", "-c", f"ulimit -n 9 && {PROGRAM} $MORE | tee --e"],
        ["sh", "-c", f'exec {PROGRAM} "$@"', "sh", "--a=$(NS)", "--b"],
        ["sh", "-c", 'setup; exec "$@"', "sh", PROGRAM, "--a=edge", "--b"],
    ],
)
def test_flags_are_read_through_a_shell(command):
    assert read(*command) == ({"a": "edge", "b": "true"}, True)


@pytest.mark.parametrize(
    "command",
    [
        ["/start.sh", "--a=edge"],
        ["sh", "-c", "/start.sh"],
        ["sh", "-c", f"{PROGRAM} --a=edge $SECRET"],
        ["sh", "-c", f"MORE=--c; {PROGRAM} $MORE"],
        ["sh", "-c", f"{PROGRAM} $(cat /flags)"],
        ["sh", "-c", f"{PROGRAM} --b $SECRET"],
        ["sh", "-c", f"if a; then {PROGRAM} --b; else {PROGRAM}; fi"],
        ["sh", "-c", f"{PROGRAM} 'open"],
        [PROGRAM, "$(SECRET)"],
    ],
)
def test_flags_that_may_be_hidden_are_not_taken_for_absent(command):
    assert not read(*command).is_complete


def test_flags_alone_go_to_the_images_own_program():
    assert command_line.read(POD, {"args": ["--b"]}) == ({"b": "true"}, True)
