"""The image that our Dockerfile makes."""

import re

from release.version import RELEASE
from tests.node import COMMIT

# The same interpreter as the entry point's, telling where it takes each module's code from.
_VERBOSE = ["python3", "-v", "-c"]
_IMPORT_EVERYTHING = """
import importlib, pkgutil, endpointsync
for module in pkgutil.walk_packages(endpointsync.__path__, "endpointsync."):
    if module.name != "endpointsync.__main__":
        importlib.import_module(module.name)
"""
_SOURCE = re.compile(r"^# code object from (\S+\.py)$", re.MULTILINE)
_BYTECODE = re.compile(r"^# code object from '(\S+\.pyc)'$", re.MULTILINE)


def assert_nothing_was_compiled(log):
    assert any("/encodings/" in file for file in _BYTECODE.findall(log)), log[-2000:]
    assert _SOURCE.findall(log) == []


def test_every_module_of_ours_loads_from_bytecode(node, image):
    done = node.images.run(image, [_IMPORT_EVERYTHING], _VERBOSE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert_nothing_was_compiled(done.stderr)


def test_doctor_compiles_nothing_in_a_pod(node, enforcing):
    command = ["env", "PYTHONVERBOSE=1", "endpointsync", "doctor"]
    assert_nothing_was_compiled(node.exec(enforcing[0], "endpointsync", *command).stderr)


def test_the_interpreter_starts_with_sigterm_blocked(node, image):
    """So that it is kept until there is a handler. The probe stands where the program would."""
    script = """
    mkdir /tmp/probe && echo 'import signal; print(signal.pthread_sigmask(0, []))' \
        >/tmp/probe/sitecustomize.py && PYTHONPATH=/tmp/probe endpointsync --version
    """
    done = node.images.run(image, [script], ["sh", "-ec"], capture_output=True, text=True)
    assert "SIGTERM" in done.stdout and RELEASE in done.stdout, done.stderr


def test_the_program_and_the_labels_give_the_commit(node, image):
    done = node.images.run(image, ["--version"], capture_output=True, text=True)
    assert done.stdout == f"{RELEASE}+g{COMMIT[:7]}\n"
    labels = node.images.describe(image)["Labels"]
    assert labels["org.opencontainers.image.revision"] == COMMIT
    assert labels["org.opencontainers.image.version"] == RELEASE
