"""The commands in our documentation, read from its pages."""

import re
import shutil

from tests.lab import ROOT
from tests.node import IMAGE, REGISTRY

_BLOCK = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)


def _first_block(page, heading):
    text = (ROOT / page).read_text()
    return _BLOCK.search(text, text.index(f"{heading}\n"))[1]


def _fill_in(script, release):
    """A reader puts in their registry and their chart's version, and changes nothing else."""
    script = script.replace("registry.example.com", REGISTRY)
    return script.replace("YOUR_VERSION", release.chart_version)


def _run(script, release):
    release.node.shell(f"IMAGE={IMAGE}\n{_fill_in(script, release)}")


def install(release):
    """The README's recipe, in a copy of the checkout."""
    unwanted = shutil.ignore_patterns(".lab", ".venv", ".*_cache")
    shutil.copytree(ROOT, release.node.home, ignore=unwanted, dirs_exist_ok=True)
    release.node.shell(_fill_in(_first_block("README.md", "# endpointsync"), release))


def enforce(release):
    """The README's next step: "run the last four lines with `--mode enforce`"."""
    script = "\n".join(_first_block("README.md", "# endpointsync").splitlines()[-4:])
    _run(script.replace("--mode shadow", "--mode enforce"), release)


def check(release):
    _run(_first_block("docs/install.md", "Check it"), release)


def uninstall(release):
    _run(_first_block("docs/install.md", "## Uninstall"), release)
