"""What an operator changes while we run: the files in the config directory."""

from pathlib import Path
from typing import Any, NamedTuple

from endpointsync.config.local import PREFIX
from endpointsync.config.settings import (
    LIVE,
    VARIABLES,
    Settings,
    SettingsError,
    parse,
    unknown,
)

_LIMITS = frozenset({"mode", "allow_namespaces", "deny_namespaces"})
_DIRECTORY = "config_dir"


class Changed(NamedTuple):
    """A setting that is not left to its default."""

    name: str
    value: str
    source: str  # "pod spec" or "ConfigMap"
    overrides: str | None  # another value in the pod spec


def _field_of(path: Path) -> str:
    """The setting that a file is named after. Raises SettingsError unless it is a live one."""
    variable = PREFIX + path.name.upper().replace("-", "_").removeprefix(PREFIX)
    if variable not in VARIABLES:
        raise SettingsError(unknown(path.name))
    if VARIABLES[variable] not in LIVE:
        raise SettingsError(f"{variable} cannot change while running; set it in the environment")
    return VARIABLES[variable]


def _read_files(paths: list[Path]) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    """The valid values, what is wrong with each invalid one, and the files that are no setting."""
    values: dict[str, Any] = {}
    invalid, strays = {}, []
    for path in paths:
        try:
            field = _field_of(path)
        except SettingsError as error:
            strays.append(str(error))
            continue
        try:
            values |= parse(PREFIX + field.upper(), path.read_text("utf-8", errors="replace"))
        except (SettingsError, OSError) as error:
            invalid[field] = str(error)
    return values, invalid, strays


def _in_doubt(settings: Settings) -> Settings:
    return (
        settings.model_copy(update={"mode": "shadow"}) if settings.mode == "enforce" else settings
    )


def read(base: Settings, current: Settings, once_valid: set[str]) -> tuple[Settings, list[str]]:
    """Lays the config directory over `base`, and returns the result with any problems.

    A file that is invalid or unreadable leaves its setting as it is in `current`. But if it limits
    what we enforce, and has no valid value to go back to, the mode is at most shadow. `once_valid`
    remembers from call to call which have one.
    """
    if base.config_dir is None:
        return base, []
    try:
        # The kubelet keeps its own entries, such as ..data, beside the keys.
        paths = sorted(p for p in base.config_dir.iterdir() if not p.name.startswith("."))
    except OSError as error:
        settings = current if _DIRECTORY in once_valid else _in_doubt(current)
        return settings, [f"cannot read {PREFIX}CONFIG_DIR: {error}"]
    values, invalid, problems = _read_files(paths)
    once_valid.intersection_update(invalid)
    once_valid.update(values, [_DIRECTORY])
    doubted = (invalid.keys() & _LIMITS) - once_valid
    for field, problem in invalid.items():
        values[field] = getattr(current, field)
        outcome = (
            "nothing is enforced until it is valid" if field in doubted else "the last value stays"
        )
        problems.append(f"{problem}; {outcome}")
    settings = base.model_copy(update=values)
    return _in_doubt(settings) if doubted else settings, problems


def _as_text(value: object) -> str:
    if isinstance(value, frozenset):
        return ",".join(sorted(value))
    if type(value) is tuple:
        return ".".join(map(str, value))
    return str(value).lower().removesuffix(".0") if isinstance(value, bool | float) else str(value)


def changed(base: Settings, current: Settings, once_valid: set[str]) -> list[Changed]:
    """Takes what `read` has made of `base`."""
    found = []
    for field, value in current:
        own = getattr(base, field)
        is_live = value != own or (field in once_valid and field in LIVE)
        if is_live or value != Settings.model_fields[field].default:
            overrides = _as_text(own) if value != own and field in base.model_fields_set else None
            source = "ConfigMap" if is_live else "pod spec"
            found.append(Changed(PREFIX + field.upper(), _as_text(value), source, overrides))
    return found
