"""Fetches and caches all that comes from outside: the guest's disk, two root file systems for
images, and the wheels that our Dockerfile installs. The lab itself has no network."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib

from tests.lab import ROOT, TOOLS
from tests.lab.released import RELEASED, unpack
from tests.node import CACHE, HERE

SUITE = "bookworm"
GUEST_PACKAGES = (
    "linux-image-cloud-amd64 kmod mount containerd runc containernetworking-plugins"
    " iptables conntrack iproute2 procps socat"
)
BASE_PACKAGES = "python3 python3-venv"
NGINX_PACKAGES = "nginx libnginx-mod-http-lua lua-cjson dumb-init"
NODE_PROGRAMS = [TOOLS / "kubelet", TOOLS / "kube-proxy"]


def _run(*command, **options):
    return subprocess.run(command, check=True, **options)


def _cached(name, make, *inputs):
    """Has `make` fill CACHE/name, unless that was made from the same inputs."""
    directory = CACHE / name
    stamp = directory / ".made-from"
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Making {directory.relative_to(ROOT)}", flush=True)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    make(directory)
    stamp.write_text(digest)


def _bootstrap(target, packages, *options):
    _run(
        *("mmdebstrap", "--quiet", "--variant=essential", f"--include={packages}"),
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        "--dpkgopt=path-exclude=/usr/share/man/*",
        *options,
        SUITE,
        target,
    )


def _guest_root(directory):
    _bootstrap(directory / "root", GUEST_PACKAGES)


def _guest(directory):
    root = CACHE / "guest-root/root"
    shutil.copytree(HERE / "guest", root / "lab", dirs_exist_ok=True)
    for program in NODE_PROGRAMS:
        shutil.copy(program, root / "lab")
    for name in ("vmlinuz", "initrd.img"):
        shutil.copy(root / name, directory)
    _run("mke2fs", "-q", "-t", "ext4", "-d", root, directory / "disk", "16G")


def _base(directory):
    """Like python:*-slim, it has no bytecode."""
    strip = '--customize-hook=find "$1/usr" -name "*.pyc" -delete'
    _bootstrap(directory / "root.tar", BASE_PACKAGES, strip)


def _nginx(directory):
    _bootstrap(directory / "root.tar", NGINX_PACKAGES)


def _wheels(directory):
    download = [sys.executable, "-m", "pip", "download", "-q", "--disable-pip-version-check"]
    download += ["--python-version=3.11", "--only-binary=:all:", f"--dest={directory}"]
    _run(*download, "--require-hashes", "-r", ROOT / "release/requirements.lock")
    for tree in (ROOT, CACHE / "released"):
        _run(*download, "--require-hashes", "-r", tree / "requirements.lock")
        project = tomllib.loads((tree / "pyproject.toml").read_text())
        _run(*download, *project["build-system"]["requires"])


def main():
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    scripts = [file.read_text() for file in sorted((HERE / "guest").iterdir())]
    programs = [program.stat().st_mtime for program in NODE_PROGRAMS]
    _cached("guest-root", _guest_root, SUITE, GUEST_PACKAGES)
    _cached("guest", _guest, SUITE, GUEST_PACKAGES, scripts, programs)
    _cached("base", _base, SUITE, BASE_PACKAGES)
    _cached("nginx", _nginx, SUITE, NGINX_PACKAGES)
    _cached("released", unpack, RELEASED)
    locks = [(ROOT / folder / "requirements.lock").read_text() for folder in (".", "release")]
    _cached("wheels", _wheels, RELEASED, locks)


if __name__ == "__main__":
    main()
