"""The package's version, for the build: the release, and the commit as its local part."""

import os
import shutil
import subprocess
from pathlib import Path

RELEASE = "0.4.0"
_ROOT = Path(__file__).parents[1]


def _commit() -> str:
    """The Dockerfile has no git, and is told."""
    if not ((_ROOT / ".git").exists() and shutil.which("git")):
        return os.environ.get("ENDPOINTSYNC_COMMIT", "")[:7]
    describe = ["git", "describe", "--always", "--abbrev=7", "--exclude=*", "--dirty=.dirty"]
    return subprocess.check_output(describe, cwd=_ROOT, text=True).strip()


def full() -> str:
    commit = _commit()
    return f"{RELEASE}+g{commit}" if commit else f"{RELEASE}+unknown"
