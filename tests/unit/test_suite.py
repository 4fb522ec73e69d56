"""The rules that the tests themselves keep."""

import asyncio
import re
import time

import pytest

from tests.lab import ROOT
from tests.unit import clock


async def test_a_day_passes_at_once():
    began = time.monotonic()
    await asyncio.sleep(86400)
    assert time.monotonic() - began == pytest.approx(86400)


def test_a_leaked_task_fails_its_test():
    tasks = []

    async def leak():
        tasks.append(asyncio.create_task(asyncio.sleep(1)))

    with pytest.raises(AssertionError, match="leaked"):
        clock.run(leak())


def test_no_module_imports_a_test_module():
    files = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    importing = re.compile(r"^\s*(from|import) .*\b(test_|conftest)", re.MULTILINE)
    assert files and not [file for file in files if importing.search(file.read_text())]
