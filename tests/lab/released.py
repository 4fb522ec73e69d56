"""The last release, from the git history."""

import subprocess

from tests.lab import ROOT

RELEASED = "62c4d17"  # its commit


def unpack(directory):
    git = ("git", "-c", f"safe.directory={ROOT}", "-C", ROOT)
    archive = subprocess.check_output([*git, "archive", RELEASED])
    directory.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
