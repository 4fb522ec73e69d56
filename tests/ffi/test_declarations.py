"""Our C declarations, on each platform that platform.lua accepts."""

import contextlib
import re
import shutil
import socket
import subprocess
import time

import pytest

from tests.ffi import luajit
from tests.lab import ROOT

SOURCE = "".join(file.read_text() for file in (ROOT / "lua").rglob("*.lua"))
COVERED = re.findall(r'\["Linux (\w+) (\w+)"\] = true', SOURCE)
DECLARED = set(re.findall(r"\b(endpointsync_\w+)\([^;]*?\)\s+asm\(", SOURCE))


@pytest.fixture
def mount(tmp_path):
    shutil.copytree(ROOT / "lua", tmp_path, dirs_exist_ok=True)
    (tmp_path / "lock").touch()
    return tmp_path


def exercise(platform, mount, port=1, descriptors=()):
    program = [*luajit.command(*platform), "tests/ffi/exercise.lua", mount]
    return subprocess.run(
        [*program, str(time.monotonic() * 1000), f"{port:04x}7f000001", *map(str, descriptors)],
        pass_fds=descriptors,
        timeout=120,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("platform", COVERED, ids="-".join)
def test_each_declaration_works_and_keeps_to_its_buffers(platform, mount):
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sidecar,
        socket.create_server(("127.0.0.1", 0), backlog=0) as pod,
        socket.create_connection(pod.getsockname()) as established,
        socket.socket() as connecting,
    ):
        sidecar.bind(str(mount / "suspects-http"))
        connecting.setblocking(False)
        with contextlib.suppress(BlockingIOError):  # the pod's backlog is full
            connecting.connect(pod.getsockname())
        descriptors = (established.fileno(), connecting.fileno())
        done = exercise(platform, mount, pod.getsockname()[1], descriptors)
        assert done.returncode == 0, done.stderr
        assert DECLARED - set(done.stdout.split()) <= {"endpointsync_musl", "endpointsync_glibc"}
        assert sidecar.recv(99, socket.MSG_DONTWAIT) == b"a suspect"
        assert connecting.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0
        assert established.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0
        assert established.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 1


def test_a_clock_of_two_longs_is_caught_on_32_bits(mount):
    clock = mount / "endpointsync/shared/clock.lua"
    edit(clock, "uint32_t seconds, unused, nanoseconds, padding;", "long seconds, nanoseconds;")
    edit(clock, '"__clock_gettime64"', '"clock_gettime"')
    done = exercise(("arm", "musl"), mount)
    assert "endpointsync_clock_gettime has written outside its buffer" in done.stderr


def test_a_platform_that_is_not_listed_is_named(mount):
    edit(mount / "endpointsync/shared/platform.lua", '["Linux arm musl"] = true', "false")
    assert "untested platform: Linux arm musl" in exercise(("arm", "musl"), mount).stderr
