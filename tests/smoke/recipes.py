"""The commands in our documentation, read from its pages."""

import re
import shlex

from tests.lab import ROOT

CHART = "ingress-nginx/ingress-nginx"
_BLOCK = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)


def _first_block(page, heading):
    text = (ROOT / page).read_text()
    return _BLOCK.search(text, text.index(f"{heading}\n"))[1]


def readme():
    return _first_block("README.md", "# endpointsync")


def run(script, release, image=""):
    """Puts in the reader's chart, its version, and the name of the release and its namespace.

    Every `ingress-nginx` is replaced, so that no new wording can aim a command at a real release.
    """
    words = {CHART: release.chart, "YOUR_VERSION": release.chart_version}
    words["ingress-nginx"] = release.name
    script = re.sub("|".join(words), lambda found: shlex.quote(words[found[0]]), script)
    release.terminal.shell(f"IMAGE={shlex.quote(image)}\n{script}")


def add(release, image, mode):
    """The README's last four lines, which follow the build of the image."""
    script = "\n".join(readme().splitlines()[-4:])
    run(script.replace("--mode shadow", f"--mode {mode}"), release, image)


def check(release):
    run(_first_block("docs/install.md", "Check it"), release)


def uninstall(release, image):
    run(_first_block("docs/install.md", "## Uninstall"), release, image)
