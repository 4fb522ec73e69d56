"""How `run` ends as a container's first process."""

import os
import subprocess
import sys

import pytest

from tests.lab import ROOT
from tests.lab.process import children, send, until

AS_PROCESS_1 = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child")


def launch(prelude, tmp_path, *starter):
    code = f"{prelude}\nimport endpointsync.__main__"
    env = os.environ | {"ENDPOINTSYNC_LUA_DIR": str(tmp_path)}
    command = [*AS_PROCESS_1, *starter, sys.executable, "-c", code, "run"]
    return subprocess.Popen(command, env=env, cwd=ROOT, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("loading", ["endpointsync.runtime.supervisor", "pydantic", "aiohttp"])
def test_sigterm_ends_it_while_it_is_still_loading(tmp_path, loading):
    stall = f"""
import sys, time
class Stall:
    def find_spec(self, name, *_):
        if name == "{loading}":
            open("{tmp_path}/stalled", "w").close()
            time.sleep(100)
sys.meta_path.insert(0, Stall())
"""
    with launch(stall, tmp_path) as process:
        try:
            until((tmp_path / "stalled").exists)
            send(*children(process.pid), 15)
            assert process.wait(30) in (0, 143)
        finally:
            process.kill()


def test_a_broken_image_exits_with_its_error(tmp_path):
    with launch("import sys; sys.modules['aiohttp'] = None", tmp_path) as process:
        assert process.wait(60) == 1
        assert "ModuleNotFoundError" in process.stderr.read()


def test_sigterm_before_the_program_has_loaded_is_kept_if_it_is_blocked(tmp_path):
    """The image's `endpointsync` starts the interpreter so."""
    early = "import os; os.kill(1, 15)"
    with launch(early, tmp_path, "env", "--block-signal=TERM") as process:
        try:
            assert process.wait(30) == 143
        finally:
            process.kill()
