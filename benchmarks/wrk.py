"""Saturates several proxies at once with wrk."""

import re
import subprocess
import tempfile
from collections.abc import Sequence

_HOSTS_IN_TURN = """
local requests, count = {}, 0
function init(hosts)
  for i, host in ipairs(hosts) do requests[i] = wrk.format("GET", "/", { Host = host }) end
end
function request()
  count = count + 1
  return requests[count % #requests + 1]
end
"""


def saturate(ports: Sequence[int], hosts: Sequence[str], seconds: int) -> list[int]:
    """Returns how many requests each proxy has served. None may fail."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(_HOSTS_IN_TURN)
        script.flush()
        command = ["wrk", "-t1", "-c48", f"-d{seconds}", "--timeout=30", "-s", script.name]
        runs = [
            subprocess.Popen(
                [*command, f"http://127.0.0.1:{port}/", "--", *hosts], stdout=subprocess.PIPE
            )
            for port in ports
        ]
        outputs = [run.communicate()[0].decode() for run in runs]
    assert not any("Non-2xx" in each or "Socket errors" in each for each in outputs), outputs
    return [int(re.findall(r"(\d+) requests in", each)[0]) for each in outputs]
