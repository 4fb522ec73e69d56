import re
import shutil

import pytest

from endpointsync.config import live, settings
from endpointsync.config.settings import Address, Settings, SettingsError
from tests.lab import ROOT
from tests.lab.kubelet import project


def load(**values):
    return settings.from_environment({f"ENDPOINTSYNC_{k}": v for k, v in values.items()})[0]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("MODE", ' "SHADOW"\r\n', "shadow"),
        ("MODE", "", "enforce"),
        ("LEASE_SECONDS", "'15'", 15),
        ("MAX_STALE_SECONDS", "2m", 120),
        ("MAX_STALE_SECONDS", "1H 1.5m", 3690),
        ("DENY_NAMESPACES", "[]", set()),
        ("DICT_SIZE", "64 MiB", 64 << 20),
        ("STREAM_PORT", "\ufeff10272\n", 10272),
        ("HEALTH_ADDR", ":9000", Address("0.0.0.0", 9000)),
        ("HEALTH_ADDR", "[::]:9000", Address("::", 9000)),
        ("NGINX_URL", "HTTP://LocalHost:1/", "http://127.0.0.1:1"),
        ("DENY_NAMESPACES", '["Shop", kube-system]\nbank,', {"shop", "kube-system", "bank"}),
        ("USE_TERMINATING", "On", True),
        ("LOG_LEVEL", "WARN", "warning"),
    ],
)
def test_settings_work_as_people_type_them(name, text, value):
    assert getattr(load(**{name: text}), name.lower()) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("LEASE_SECONDS", "0"),
        ("LEASE_SECONDS", "nan"),
        ("DICT_SIZE", "32"),
        ("DICT_SIZE", "32m; include /etc/passwd"),
        ("STREAM_PORT", "70000"),
        ("HEALTH_ADDR", "10271"),
        ("HEALTH_ADDR", "127.0.0.1:0"),
        ("NGINX_URL", "https://127.0.0.1:10246"),
        ("ALLOW_NAMESPACES", "team-*"),
        ("ALLOW_NAMESPACES", "[]"),
        ("ALLOW_NAMESPACES", ", "),
        ("WATCH_NAMESPACE", "../secrets"),
        ("ZONE_FALLBACK", "maybe"),
    ],
)
def test_an_invalid_value_is_named(name, text):
    with pytest.raises(
        SettingsError, match=re.escape(f"ENDPOINTSYNC_{name} is {text!r}, but must")
    ):
        load(**{name: text})


def test_live_files_that_cannot_apply_are_reported_and_change_nothing(tmp_path):
    base = load(CONFIG_DIR=str(tmp_path))
    (tmp_path / "log-level").write_text("debug\r\n", "utf-8-sig")
    (tmp_path / "ENDPOINTSYNC_MODE").write_text("off", "utf-16")
    (tmp_path / "ENDPOINTSYNC_DICT_SIZE").write_text("1m")
    (tmp_path / "ENDPOINTSYNC_MOOD").write_text("off")
    result, problems = live.read(base, base.model_copy(update={"mode": "shadow"}), {"mode"})
    assert (result.log_level, result.mode, result.dict_size) == ("debug", "shadow", 64 << 20)
    assert len(problems) == 3


def test_the_docs_give_every_setting_with_its_default():
    page = (ROOT / "docs/settings.md").read_text()
    rows = re.findall(r"^\| `(ENDPOINTSYNC_\w+)` \| (.+?) \| (yes|no) \|", page, re.MULTILINE)
    assert sorted(row[0] for row in rows) == sorted(settings.VARIABLES)
    for variable, default, is_live in rows:
        field = settings.VARIABLES[variable]
        actual = Settings.model_fields[field].default
        if default.startswith("`"):
            assert settings.parse(variable, default.strip("`")) == {field: actual}
        else:
            assert actual in (None, frozenset())
        assert (is_live == "yes") == (field in settings.LIVE)


@pytest.mark.parametrize(
    ("steps", "modes"),
    [
        ([{"MODE": "shadwo"}, {"MODE": "enforce"}, {"MODE": "shadwo"}], "shadow enforce enforce"),
        ([{}, {"MODE": "shadwo"}, {}], "enforce shadow enforce"),
        ([{"MODE": "enforce"}, {}, {"MODE": "shadwo"}], "enforce enforce shadow"),
        ([{"MODE": "enforce", "DENY_NAMESPACES": "a*"}, {"MODE": "enforce"}], "shadow enforce"),
        ([{"ALLOW_NAMESPACES": "a"}, {"ALLOW_NAMESPACES": "a*"}], "enforce enforce"),
        ([{"MODE": "off", "ALLOW_NAMESPACES": "a*"}], "off"),
        ([{"ALLOW_NAMESPACES": "[]"}, {"ALLOW_NAMESPACES": ""}], "shadow enforce"),
        ([{"LEASE_SECONDS": "soon"}], "enforce"),
        ([None, {}, None], "shadow enforce enforce"),
    ],
)
def test_a_limit_without_a_valid_value_to_go_back_to_does_not_enforce(tmp_path, steps, modes):
    directory, once_valid = tmp_path / "live", set()
    current = base = load(CONFIG_DIR=str(directory))
    for files, mode in zip(steps, modes.split(), strict=True):
        shutil.rmtree(directory, ignore_errors=True)
        if files is not None:
            project(directory, files)
        current, _ = live.read(base, current, once_valid)
        assert current.mode == mode


@pytest.mark.parametrize(
    ("key", "mode"),
    [
        ("ENDPOINTSYNC_ALLOW_NAMESPACE", "shadow"),
        ("ENDPOINTSYNC_DENY_NAMESPCES", "shadow"),
        ("ENDPOINTSYNC_MOD", "shadow"),
        ("ENDPOINT_SYNC_MODE", "shadow"),
        ("exclude", "shadow"),
        ("ENDPOINTSYNC_LOG_LEVL", "enforce"),
        ("ENDPOINTSYNC_LEAST_BUSY_NAMESPACE", "enforce"),
        ("ENDPOINTSYNC_DICT_SIZE", "enforce"),
    ],
)
def test_a_misspelt_live_key_that_may_be_a_limit_does_not_enforce(tmp_path, key, mode):
    base, once_valid = load(CONFIG_DIR=str(tmp_path)), set()
    (tmp_path / key).write_text("staging")
    current, (problem,) = live.read(base, base, once_valid)
    assert current.mode == mode and key in problem
    assert ("nothing is enforced" in problem) == (mode == "shadow")
    (tmp_path / key).unlink()
    assert live.read(base, current, once_valid) == (base, [])


@pytest.mark.parametrize("digits", [59, 100_000])
def test_a_long_invalid_duration_is_refused_without_backtracking(digits):
    """A pattern that backtracks takes seconds for the first text, and never ends for the second."""
    with pytest.raises(SettingsError, match="LEASE_SECONDS"):
        load(LEASE_SECONDS=("1" * digits + "s") * 3 + "1" * digits + "x")


def test_the_variables_of_a_service_that_is_named_like_us_are_ignored():
    links = {"SERVICE_HOST": "198.19.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80"}
    links |= {"PORT": "tcp://198.19.0.1:80", "PORT_80_TCP": "tcp://198.19.0.1:80"}
    links |= {"PORT_80_TCP_ADDR": "198.19.0.1"}
    names = ("ENDPOINTSYNC", "ENDPOINTSYNC_STREAM")
    environ = {f"{name}_{key}": value for name in names for key, value in links.items()}
    assert settings.from_environment(environ) == (load(), [])
    ours = environ | {"ENDPOINTSYNC_STREAM_PORT": "10272"}
    assert settings.from_environment(ours)[0].stream_port == 10272
