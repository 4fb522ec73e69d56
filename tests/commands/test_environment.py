"""How the commands take their variables."""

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
