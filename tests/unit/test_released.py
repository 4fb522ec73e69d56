"""released.txt has each module of release 0.1.0, with its public names and their arguments."""

import importlib
import inspect
from pathlib import Path

import pytest

from endpointsync.moved import MOVED

LINES = Path(__file__).with_name("released.txt").read_text().splitlines()
RELEASED = {module: names for module, *names in map(str.split, LINES)}


@pytest.mark.parametrize("path", RELEASED)
def test_every_released_name_still_takes_its_arguments(path):
    module = importlib.import_module(path)
    for each in RELEASED[path]:
        name, bracket, arguments = each.removesuffix(")").partition("(")
        found = getattr(module, name)
        if bracket:
            released = list(filter(None, arguments.split(",")))
            signature = inspect.signature(found)
            assert list(signature.parameters)[: len(released)] == released, each
            signature.bind(*released)  # whatever has been added has a default


def test_an_old_path_gives_the_module_itself():
    for old, new in MOVED.items():
        module = importlib.import_module(f"endpointsync.{new}")
        assert importlib.import_module(f"endpointsync.{old}") is module
        assert module.__spec__.name == f"endpointsync.{new}"
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("endpointsync.never")
