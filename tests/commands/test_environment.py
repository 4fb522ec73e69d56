"""How the commands take their variables."""

import socket

import pytest

from tests.commands.invoke import run


def test_invalid_variables_exit_2_and_are_all_named():
    result = run("run", ENDPOINTSYNC_MODE="enfroce", ENDPOINTSYNC_STREAM_PORT="tcp")
    assert result.returncode == 2
    assert "ENDPOINTSYNC_MODE is 'enfroce', but must be enforce, shadow or off" in result.stderr
    assert "ENDPOINTSYNC_STREAM_PORT is 'tcp'" in result.stderr


def test_an_unknown_variable_gets_the_nearest_known_one(tmp_path):
    result = run("install", ENDPOINTSYNC_LEASE="5", ENDPOINTSYNC_LUA_DIR=str(tmp_path))
    assert result.returncode == 0
    assert "the nearest one is ENDPOINTSYNC_LEASE_SECONDS" in result.stderr


def test_install_keeps_the_token_and_names_a_directory_it_cannot_use(tmp_path):
    tokens = set()
    for _ in range(2):
        assert run("install", ENDPOINTSYNC_LUA_DIR=str(tmp_path)).returncode == 0
        tokens.add((tmp_path / "token").read_text())
    assert len(tokens) == 1
    result = run("install", ENDPOINTSYNC_LUA_DIR=str(tmp_path / "token"))
    assert result.returncode == 1 and "cannot install into ENDPOINTSYNC_LUA_DIR" in result.stderr


@pytest.fixture
def no_sidecar():
    """The variables of a machine that is no pod, with a port at which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        yield {"ENDPOINTSYNC_HEALTH_ADDR": address, "KUBERNETES_SERVICE_HOST": ""}


@pytest.mark.parametrize("command", ["status", "doctor", "report", "resume"])
def test_on_a_workstation_a_command_points_to_fleet(command, no_sidecar):
    result = run(command, **no_sidecar)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"`endpointsync fleet {command} -n " in result.stderr and "install" not in result.stderr


def test_in_a_pod_without_our_volume_a_command_does_not_point_to_fleet(no_sidecar):
    result = run("status", **no_sidecar | {"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
    assert "no sidecar answers" in result.stderr and "fleet" not in result.stderr
