"""The smoke test uses no cluster but the one that it was given. No test here makes a connection."""

import os

import pytest

from tests.lab import TOOLS
from tests.lab.cluster import write_kubeconfig
from tests.smoke import recipes
from tests.smoke.kubeconfig import terminal_for
from tests.smoke.release import Release
from tests.smoke.terminal import Terminal

NAMED, OTHER = "https://named.invalid", "https://other.invalid"


def kubeconfig(file, server):
    file.with_name("ca").write_text("ca")
    return write_kubeconfig(file, server, file.with_name("ca"), token="token")


@pytest.fixture(autouse=True)
def another_cluster(tmp_path, monkeypatch):
    """It is in each place where kubectl or helm looks by itself."""
    (tmp_path / ".kube").mkdir()
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig(tmp_path / ".kube/config", OTHER)))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HELM_KUBEAPISERVER", OTHER)
    monkeypatch.setenv("KUBERNETES_MASTER", OTHER)
    monkeypatch.setenv("PATH", f"{TOOLS}:{os.environ['PATH']}")


def test_the_named_cluster_stays_in_use_although_its_file_changes(tmp_path):
    terminal, server = terminal_for(kubeconfig(tmp_path / "named", NAMED), tmp_path)
    kubeconfig(tmp_path / "named", OTHER)
    seen = terminal.shell("kubectl config view; helm env; env").stdout
    assert server == NAMED and NAMED in seen and OTHER not in seen


@pytest.mark.parametrize("fault", ["missing", "empty", "no server"])
def test_a_file_that_names_no_cluster_is_refused(tmp_path, fault):
    file = tmp_path / "named"
    if fault == "empty":
        file.touch()
    elif fault == "no server":
        kubeconfig(file, "")
    with pytest.raises(SystemExit, match="--kubeconfig"):
        terminal_for(file, tmp_path)


def test_no_recipe_names_the_release_that_a_cluster_may_already_have(tmp_path):
    for program in ("helm", "kubectl", "docker"):
        (tmp_path / program).write_text(f'#!/bin/sh\ncat >/dev/null\necho {program} "$@" >>calls\n')
        (tmp_path / program).chmod(0o755)
    terminal = Terminal(tmp_path, {"PATH": f"{tmp_path}:{os.defpath}"})
    release = Release(terminal, "own", "chart", "1.0.0", ingress_class="own")
    recipes.add(release, "image", "enforce")
    recipes.check(release)
    recipes.uninstall(release, "image")
    calls = (tmp_path / "calls").read_text()
    assert "helm -n own upgrade own chart --version 1.0.0" in calls and "--mode enforce" in calls
    assert "ingress-nginx" not in calls
    assert all(" -n own " in call for call in calls.splitlines() if not call.startswith("docker"))
