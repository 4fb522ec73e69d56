"""Unit tests need no lab and no real time: an `async def` test runs on a fake clock."""

import inspect

import pytest

from tests.unit import clock
from tests.unit.console import Console


@pytest.fixture
def console(monkeypatch, tmp_path):
    return Console(monkeypatch, tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    clock.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True
