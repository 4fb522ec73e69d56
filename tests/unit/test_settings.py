import re

import pytest

from endpointsync.config import live, settings
from endpointsync.config.settings import Address, Settings, SettingsError
from tests.lab import ROOT


def load(**values):
    return settings.from_environment({f"ENDPOINTSYNC_{k}": v for k, v in values.items()})[0]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("MODE", ' "SHADOW"\r\n', "shadow"),
        ("MODE", "", "enforce"),
        ("LEASE_SECONDS", "'15'", 15),
        ("MAX_STALE_SECONDS", "2m", 120),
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
    result, problems = live.read(base, base.model_copy(update={"mode": "shadow"}))
    assert (result.log_level, result.mode, result.dict_size) == ("debug", "shadow", 32 << 20)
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
