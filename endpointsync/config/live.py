"""Reads the *live* settings, which an operator can change while the sidecar runs.

They are the files in the config directory, usually a mounted ConfigMap with one key for each
setting. They override the environment variables.

A typo must never make the sidecar do more than the operator meant. Three settings are *limits*,
which restrict where it changes traffic: the mode, and the allowed and denied namespaces. While a
limit is unclear, because its value is invalid or its name may be misspelt, the mode `enforce` is
lowered to `shadow`, in which the sidecar only observes.
"""

import difflib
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
# How similar an unknown name must be to a setting's, from 0 to 1, to count as a misspelling of it.
_ALIKE = 0.8


class Changed(NamedTuple):
    """A setting that is not left to its default."""

    name: str
    value: str
    source: str  # "pod spec" or "ConfigMap"
    overrides: str | None  # The pod spec's value, if the ConfigMap overrides it with another.


def _variable_of(path: Path) -> str:
    return PREFIX + path.name.upper().replace("-", "_").removeprefix(PREFIX)


def _may_be_a_limit(variable: str) -> bool:
    """Whether an unknown name may have been meant as a limit. Any name may, unless it is nearly the
    name of a live setting that is no limit."""
    name = variable.removeprefix(PREFIX).lower()
    nearest = difflib.get_close_matches(name, sorted(LIVE), 1, _ALIKE)
    return not nearest or nearest[0] in _LIMITS


def _check_other_files(paths: list[Path]) -> tuple[list[str], bool]:
    """Checks the files that do not name a live setting. Returns a message for each, and whether any
    of them may have been meant as a limit."""
    problems, has_misspelt_limit = [], False
    for path in paths:
        variable = _variable_of(path)
        if variable in VARIABLES:
            if VARIABLES[variable] not in LIVE:
                problems.append(
                    f"{variable} cannot change while running; set it in the environment"
                )
        elif _may_be_a_limit(variable):
            problems.append(
                f"{unknown(path.name)}; nothing is enforced until it is fixed or deleted"
            )
            has_misspelt_limit = True
        else:
            problems.append(unknown(path.name))
    return problems, has_misspelt_limit


def _read_files(paths: list[Path]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the valid values, and a message for each invalid one, both by the setting's field."""
    values: dict[str, Any] = {}
    invalid = {}
    for path in paths:
        variable = _variable_of(path)
        if VARIABLES.get(variable) in LIVE:
            try:
                values |= parse(variable, path.read_text("utf-8", errors="replace"))
            except (SettingsError, OSError) as error:
                invalid[VARIABLES[variable]] = str(error)
    return values, invalid


def _at_most_shadow(settings: Settings) -> Settings:
    return (
        settings.model_copy(update={"mode": "shadow"}) if settings.mode == "enforce" else settings
    )


def read(base: Settings, current: Settings, once_valid: set[str]) -> tuple[Settings, list[str]]:
    """Returns the settings in `base` with the config directory's laid over them, and any problems.

    A file that is invalid or unreadable leaves its setting as it is in `current`. But if it is a
    limit, and has no valid value to go back to, the mode is at most shadow. The mode is also at
    most shadow while a file's unknown name may have been meant as a limit, or if the directory has
    never been readable.

    The caller keeps `once_valid` from call to call, and this function updates it. It has the
    settings whose file has had a valid value since it appeared, and _DIRECTORY once the directory
    was read.
    """
    if base.config_dir is None:
        return base, []
    try:
        # The kubelet keeps its own entries, such as ..data, beside the keys.
        paths = sorted(p for p in base.config_dir.iterdir() if not p.name.startswith("."))
    except OSError as error:
        settings = current if _DIRECTORY in once_valid else _at_most_shadow(current)
        return settings, [f"cannot read {PREFIX}CONFIG_DIR: {error}"]
    values, invalid = _read_files(paths)
    problems, has_misspelt_limit = _check_other_files(paths)
    once_valid.intersection_update(invalid)
    once_valid.update(values, [_DIRECTORY])
    unclear_limits = (invalid.keys() & _LIMITS) - once_valid
    for field, problem in invalid.items():
        values[field] = getattr(current, field)
        outcome = (
            "nothing is enforced until it is valid"
            if field in unclear_limits
            else "the last value stays"
        )
        problems.append(f"{problem}; {outcome}")
    settings = base.model_copy(update=values)
    return _at_most_shadow(settings) if unclear_limits or has_misspelt_limit else settings, problems


def _as_text(value: object) -> str:
    if isinstance(value, frozenset):
        return ",".join(sorted(value))
    if type(value) is tuple:
        return ".".join(map(str, value))
    return str(value).lower().removesuffix(".0") if isinstance(value, bool | float) else str(value)


def changed(base: Settings, current: Settings, once_valid: set[str]) -> list[Changed]:
    """Lists the settings that are not left to their defaults, with where each is set. `current` and
    `once_valid` are what `read` has made of `base`."""
    found = []
    for field, value in current:
        own = getattr(base, field)
        is_live = value != own or (field in once_valid and field in LIVE)
        if is_live or value != Settings.model_fields[field].default:
            overrides = _as_text(own) if value != own and field in base.model_fields_set else None
            source = "ConfigMap" if is_live else "pod spec"
            found.append(Changed(PREFIX + field.upper(), _as_text(value), source, overrides))
    return found
