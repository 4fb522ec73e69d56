"""The rules that the tests themselves keep."""

import asyncio
import os
import re
import time

import pytest

from tests.lab import ROOT
from tests.lab.process import Process, children, until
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


def test_a_stop_ends_a_child_that_keeps_forking_with_all_that_it_has_started(tmp_path):
    forking = "for n in $(seq 200); do sleep 30 & sleep 0.005; done; wait"
    reading, writing = os.pipe()  # it ends when the last of them does
    command = ["sh", "-c", f"sh -c '{forking}' & wait"]
    process = Process(command, tmp_path / "log", pass_fds=[writing])
    os.close(writing)
    until(lambda: any(len(children(pid)) > 10 for pid in children(process.pid)))
    process.stop()
    os.set_blocking(reading, False)
    with open(reading, "rb") as pipe:
        assert pipe.read() == b""


def test_no_module_imports_a_test_module():
    files = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    importing = re.compile(r"^\s*(from|import) .*\b(test_|conftest)", re.MULTILINE)
    assert files and not [file for file in files if importing.search(file.read_text())]
