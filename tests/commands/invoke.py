"""Runs a command as a user does. These tests need no lab."""

import os
import subprocess
import sys

from tests.lab import ROOT


def run(*arguments, text=None, **environ):
    return subprocess.run(
        [sys.executable, "-m", "endpointsync", *arguments],
        input=text,
        env=os.environ | environ,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
