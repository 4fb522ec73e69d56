"""LuaJIT for each platform, built from what `run` has unpacked."""

import os
import shutil
import subprocess

from tests.lab import ROOT

CACHE = ROOT / ".lab/ffi"
_TARGETS = {"x64": "x86_64-linux-gnu", "arm64": "aarch64-linux-gnu", "arm": "arm-linux-gnueabihf"}


def _toolchain(target, libc):
    """The command that compiles, and the one that runs its result on x86-64."""
    machine = target.partition("-")[0]
    qemu = [f"qemu-{machine}-static"] if machine != "x86_64" else []
    if libc == "glibc":
        return f"{target}-gcc", qemu and [*qemu, "-L", f"/usr/{target}"]
    musl, root = target.replace("gnu", "musl"), CACHE / "root"
    specs = CACHE / f"{musl}.specs"
    text = (root / f"usr/lib/{musl}/musl-gcc.specs").read_text()
    specs.write_text(text.replace("/usr/", f"{root}/usr/"))
    (loader,) = root.glob(f"**/{musl}/libc.so")
    return f"{target}-gcc -specs {specs} -L{loader.parent}", [*qemu, str(loader)]


def command(architecture, libc):
    compiler, runner = _toolchain(_TARGETS[architecture], libc)
    source = CACHE / f"{architecture}-{libc}/src"
    if not (source / "luajit").exists():
        shutil.copytree(CACHE / "luajit", source.parent, dirs_exist_ok=True)
        options = [f"CC={compiler}", "BUILDMODE=static", "TARGET_STRIP=true"]
        for tool in ("minilua", "buildvm"):  # they need the target's pointer size
            options.append(f"{tool.upper()}_X={' '.join(runner)} host/{tool}")
        if libc == "musl":  # Debian's unwinder is built for glibc, so LuaJIT uses its own
            options.append("XCFLAGS=-DLUAJIT_NO_UNWIND")
        subprocess.run(["make", "-s", f"-j{os.cpu_count()}", *options], cwd=source, check=True)
    return [*runner, source / "luajit"]
