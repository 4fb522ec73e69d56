"""Each way to get the package tells its commit."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from release.version import RELEASE
from tests.lab import ROOT

PARTS = ("LICENSE", "README.md", "pyproject.toml", "endpointsync", "lua", "release")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    subprocess.run(["cp", "-r", *PARTS, ".gitignore", tmp_path / "source"], cwd=ROOT, check=True)
    return tmp_path / "source"


def commit(source):
    who = ["-c", "user.name=lab", "-c", "user.email=lab@example.com"]
    for words in (["init", "-q"], ["add", "."], [*who, "commit", "-qm", "all"]):
        subprocess.run(["git", *words], cwd=source, check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=source, text=True)[:7]


def installed_version(what, tmp_path, **variables):
    site = tmp_path / "site"
    shutil.rmtree(site, ignore_errors=True)
    options = ["-q", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    install = [sys.executable, "-m", "pip", "install", *options, "--target", site, what]
    subprocess.run(install, env=os.environ | variables, check=True)
    environ = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.check_output([site / "bin/endpointsync", "--version"], env=environ, text=True)


def test_from_a_git_url_and_from_a_changed_checkout(source, tmp_path):
    version = f"{RELEASE}+g{commit(source)}"
    (source / "README.md").write_text("changed")
    assert installed_version(f"git+{source.as_uri()}", tmp_path) == f"{version}\n"
    assert installed_version(source, tmp_path) == f"{version}.dirty\n"


def test_without_git_as_in_the_dockerfile(source, tmp_path):
    told = installed_version(source, tmp_path, ENDPOINTSYNC_COMMIT="1a2b3c4d" * 5)
    assert told == f"{RELEASE}+g1a2b3c4\n"
    assert installed_version(source, tmp_path) == f"{RELEASE}+unknown\n"


def test_the_image_the_manifests_and_the_recipes_name_this_release():
    files = [ROOT / "Dockerfile", ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(file.read_text() for file in [*files, *ROOT.glob("manifests/**/*.yaml")])
    assert set(re.findall(r"(?:endpointsync:|image\.version=)(\d[\w.]*\w)", text)) == {RELEASE}
