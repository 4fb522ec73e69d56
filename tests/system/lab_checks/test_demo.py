import os
import re
import subprocess
import sys

from tests.lab import ROOT


def test_the_demo_loses_requests_only_without_the_sidecar():
    environ = {name: value for name, value in os.environ.items() if name != "LAB_INSIDE"}
    command = [sys.executable, "-m", "tests.lab.demo", "--rolls", "1", "--lag", "4"]
    output = subprocess.check_output(command, cwd=ROOT, env=environ, text=True)
    without, with_sidecar = re.findall(r"([\d,]+) of [\d,]+", output)
    assert without != "0" and with_sidecar == "0"
    assert "Real:" in output and "Stand-ins:" in output
