"""The container outlives the sidecar process. tests/node/ has the same under a real kubelet."""

import json
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.apps import A, B, address
from tests.lab.kubelet import project
from tests.lab.load import Load
from tests.lab.process import send, until
from tests.lab.sidecar import account

MIB = 1 << 20
# Before and after a thread has taken over the writing of the log.
FATAL_FAULTS = {
    "loading": "import sys; sys.modules['aiohttp'] = None",
    "running": "from endpointsync.commands import run; run.Sidecar = None",
}
BLOCK_THE_LOG = """
import fcntl, os
unread, full = os.pipe()
os.write(full, bytes(fcntl.fcntl(full, fcntl.F_GETPIPE_SZ)))
os.dup2(full, 2)
"""


def replace_child(sidecar, how):
    old = sidecar.child
    how(old)
    until(lambda: sidecar.child not in (old, sidecar.process.pid), 60)
    until(lambda: sidecar.health() == "ok", 60)


def fake_container(sidecar, directory, more=""):
    """A cgroup with a limit of 256 MiB. Returns a function that sets how much of it is used."""

    def use(mib, limit=256 * MIB):
        stat = f"anon 1\nactive_file {60 * MIB}\ninactive_file {40 * MIB}\n"
        usage = {"memory.current": str((mib + 100) * MIB), "memory.stat": stat}
        project(directory, {"memory.max": str(limit), **usage}, keep_old=True)

    use(100)
    sidecar.prelude(f"""
        import pathlib
        from endpointsync.runtime import memory
        memory._CGROUP = pathlib.Path("{directory}")
        {more}
    """)
    return use


def test_five_crashes_and_a_hang_are_invisible_to_traffic(lab, ingress, sidecar, start):
    app = lab.app("web", [A])
    start(lease_seconds=120)
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    with Load(ingress.port, [app.host], pause=0.01) as load:
        for number in (*[signal.SIGKILL] * 4, signal.SIGSEGV, signal.SIGSTOP):
            replace_child(sidecar, lambda pid, number=number: send(pid, number))
    assert load.outcomes() == {B}
    assert sidecar.metric("restarts_total", cause="crash") == 5
    assert sidecar.metric("restarts_total", cause="hang") >= 1
    assert "crash, signal 11" in [line.get("cause") for line in sidecar.logs()]
    app.set([address(1)])
    sidecar.acknowledged(app.backend, address(1))


def test_memory_is_judged_for_the_whole_container(lab, ingress, sidecar, start, tmp_path):
    app = lab.app("web", [A])
    use = fake_container(sidecar, tmp_path)
    start(lease_seconds=120)
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    child = sidecar.child
    use(220)
    until(lambda: "220 of 256 MiB" in sidecar.health() and ingress.served(app.host) == {A})
    assert sidecar.child == child
    use(250)
    until(lambda: sidecar.child != child)
    use(100)
    until(lambda: sidecar.holds(app.backend, B), 60)
    assert sidecar.metric("restarts_total", cause="memory") >= 1


def test_a_limit_that_changes_in_place_is_followed(sidecar, start, tmp_path):
    def data_limit():
        return resource.prlimit(child, resource.RLIMIT_DATA)[0]

    use = fake_container(sidecar, tmp_path)
    start()
    child = sidecar.child
    use(400, limit=2048 * MIB)
    until(lambda: data_limit() > 1024 * MIB)
    use(400, limit="max")
    until(lambda: data_limit() == resource.RLIM_INFINITY)
    assert sidecar.health() == "ok"
    use(900, limit=1024 * MIB)
    until(lambda: "900 of 1024 MiB" in sidecar.health())
    assert sidecar.child == child


@pytest.mark.parametrize("stat", [None, "anon 1\n"], ids=["missing", "without the cache"])
def test_it_runs_in_a_cgroup_that_does_not_tell_its_cache(lab, sidecar, start, tmp_path, stat):
    app = lab.app("web", [A])
    fake_container(sidecar, tmp_path)
    files = {"memory.max": str(256 * MIB), "memory.current": str(255 * MIB)}
    project(tmp_path, files | ({"memory.stat": stat} if stat else {}))
    start()
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    assert sidecar.metric("restarts_total", cause="memory") == 0


def test_a_guard_that_fails_does_not_end_the_supervisor(sidecar, start, tmp_path):
    fake_container(sidecar, tmp_path, "memory.data_size = None")
    start()
    replace_child(sidecar, lambda pid: send(pid, signal.SIGKILL))
    assert sidecar.metric("restarts_total", cause="crash") == 1


def test_settings_are_reread_when_no_inotify_instance_is_left(sidecar, start, tmp_path):
    """The limit is that of a user namespace which only this sidecar is in."""
    project(tmp_path, {})
    script = 'echo 0 >/proc/sys/user/max_inotify_instances && exec "$@"'
    sidecar.program = ("unshare", "--map-root-user", "sh", "-c", script, "-", *sidecar.program)
    start(config_dir=tmp_path)
    project(tmp_path, {"ENDPOINTSYNC_MODE": "shadow"})
    until(lambda: sidecar.metric("info", mode="shadow") == 1)
    assert sidecar.metric("task_failures_total") == 0


def test_a_spike_is_refused_before_it_reaches_the_limit(sidecar, start, tmp_path):
    spike = "lambda *_: (bytearray(150 << 20), open(__import__('os').environ['SPIKED'], 'w'))"
    fake_container(sidecar, tmp_path, f"import signal; signal.signal(signal.SIGUSR1, {spike})")
    sidecar.env["SPIKED"] = str(tmp_path / "spiked")
    start()
    sidecar.expected_error = "MemoryError"
    send(sidecar.child, signal.SIGUSR1)
    # It ends the sidecar process, or only the task that the signal has interrupted.
    until(lambda: any("MemoryError" in line.get("traceback", "") for line in sidecar.logs()))
    until(lambda: sidecar.health() == "ok", 60)
    assert not (tmp_path / "spiked").exists()


@pytest.mark.parametrize("fault", FATAL_FAULTS.values(), ids=FATAL_FAULTS)
def test_a_fatal_error_is_one_line_of_json(sidecar, fault):
    sidecar.prelude(fault)
    done = sidecar.command("run")
    (line,) = map(json.loads, done.stderr.splitlines())
    assert (done.returncode, line["level"]) == (1, "error")
    assert line["traceback"].startswith("Traceback")


@pytest.mark.parametrize("fault", FATAL_FAULTS.values(), ids=FATAL_FAULTS)
def test_a_fatal_error_ends_the_child_although_the_log_is_blocked(sidecar, fault):
    sidecar.prelude(f"{BLOCK_THE_LOG}\n{fault}")
    assert sidecar.command("run").returncode == 1


def test_the_probe_passes_without_the_api_server_or_a_permission(lab, ingress, sidecar, relay):
    def has_started():
        return sidecar.command("started").returncode == 0

    assert "has not started" in sidecar.command("started").stderr
    with relay.outage():
        sidecar.launch()
        until(has_started)
        assert sidecar.health() != "ok"
    sidecar.stop()
    assert not has_started()
    sidecar.use(lab.cluster.url, lab.cluster.ca, token=account(lab.cluster, "powerless", [], []))
    sidecar.launch()
    until(has_started)
    until(lambda: "no permission" in sidecar.health())


def test_commands_beside_a_sidecar_load_no_large_library(lab, sidecar, start):
    app = lab.app("web", [A])
    start()
    sidecar.prelude("""
        import atexit, sys
        large = {"pydantic", "aiohttp", "kubernetes", "prometheus_client", "watchfiles"}
        atexit.register(lambda: print("loaded", *large & sys.modules.keys(), file=sys.stderr))
    """)
    commands = [["doctor", "--json"]] * 3 + [["status"], ["diff"], ["explain", app.backend]]
    with ThreadPoolExecutor(7) as pool:
        results = list(pool.map(lambda each: sidecar.command(*each), [*commands, ["started"]]))
    results += [sidecar.command(each) for each in ("pause", "resume")]
    assert {each.stderr for each in results} == {"loaded\n"}
    assert "may list and watch services" in str(json.loads(results[0].stdout))
    assert sidecar.set(mode="enforced").command("status").returncode == 2


def test_doctor_without_a_sidecar_minds_the_memory_limit(ingress, sidecar, tmp_path):
    ingress.sync()
    use = fake_container(sidecar, tmp_path)
    assert "may list and watch services" in sidecar.command("doctor").stdout
    use(220)
    assert "too near the container's memory limit" in sidecar.command("doctor").stdout
