"""What an operator changes while we run: the files in the config directory, and the pause."""

import os
from pathlib import Path
from typing import Any

from endpointsync.config.settings import (
    LIVE,
    PREFIX,
    VARIABLES,
    Settings,
    SettingsError,
    parse,
    unknown,
)

_PAUSED = "paused"


def pause_file(settings: Settings) -> Path:
    """It lies in the pod's emptyDir, so it outlives a restart of either container."""
    return settings.lua_dir / _PAUSED


def is_paused(settings: Settings) -> bool:
    return os.path.exists(pause_file(settings))  # unlike Path.exists, it never raises


def read(base: Settings, current: Settings) -> tuple[Settings, list[str]]:
    """Lays the config directory over `base`, and returns the result with any problems.

    A file that is invalid or unreadable leaves its setting as it is in `current`.
    """
    if base.config_dir is None:
        return base, []
    try:
        # The kubelet keeps its own entries, such as ..data, beside the keys.
        paths = sorted(p for p in base.config_dir.iterdir() if not p.name.startswith("."))
    except OSError as error:
        return current, [f"cannot read {PREFIX}CONFIG_DIR: {error}"]
    values: dict[str, Any] = {}
    problems = []
    for path in paths:
        variable = PREFIX + path.name.upper().replace("-", "_").removeprefix(PREFIX)
        field = VARIABLES.get(variable)
        if field is None:
            problems.append(unknown(path.name))
        elif field not in LIVE:
            problems.append(f"{variable} cannot change while running; set it in the environment")
        else:
            try:
                values |= parse(variable, path.read_text("utf-8", errors="replace"))
            except (SettingsError, OSError) as error:
                values[field] = getattr(current, field)
                problems.append(f"{error}; the last value stays")
    return base.model_copy(update=values), problems
