"""Installs programs from conda-forge, on a machine that need not have conda."""

import asyncio
import os
import sys

import rattler

from tests.lab import ROOT

# By the folder in .lab that they go into.
PACKAGES = {
    "tools": [
        "kubernetes-server=1.34",
        "kubernetes-client=1.34",  # for kubectl kustomize
        "kubernetes-helm",
    ],
    "traefik": ["traefik=3"],  # only for the benchmarks
    "oldest-python": ["python=3.11"],  # these two for tests/versions
    "image-python": ["python=3.13"],
    "syft": ["syft=1"],  # for release/build
}


async def install(packages, prefix):
    records = await rattler.solve(
        ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    (name,) = sys.argv[1:] or ["tools"]
    packages, prefix = PACKAGES[name], ROOT / ".lab" / name
    stamp = prefix / "installed"
    if not stamp.exists() or stamp.read_text() != str(packages):
        print("Installing", ", ".join(packages), "into .lab", flush=True)
        asyncio.run(install(packages, prefix))
        stamp.write_text(str(packages))
        os._exit(0)  # rattler's threads can crash the interpreter's shutdown
