"""Installs the Kubernetes programs from conda-forge, on a machine that need not have conda."""

import asyncio
import os

import rattler

from tests.lab import TOOLS

PACKAGES = [
    "kubernetes-server=1.34",
    "kubernetes-client=1.34",  # for kubectl kustomize
    "kubernetes-helm",
]


async def install():
    records = await rattler.solve(
        ["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, TOOLS.parent, show_progress=False)


if __name__ == "__main__":
    stamp = TOOLS.parent / "installed"
    if not stamp.exists() or stamp.read_text() != str(PACKAGES):
        print("Installing", ", ".join(PACKAGES), "into .lab", flush=True)
        asyncio.run(install())
        stamp.write_text(str(PACKAGES))
        os._exit(0)  # rattler's threads can crash the interpreter's shutdown
