"""Projected volumes, updated as the kubelet does it: by swapping one link."""

import shutil
import tempfile
from pathlib import Path


def project(directory, files, keep_old=False):
    directory.mkdir(parents=True, exist_ok=True)
    data, draft = directory / "..data", directory / "..data_tmp"
    old = data.resolve() if data.exists() else None
    new = Path(tempfile.mkdtemp(prefix="..", dir=directory))
    for name, text in files.items():
        (new / name).write_text(text)
    draft.symlink_to(new.name)
    draft.replace(data)
    for link in directory.iterdir():
        if not link.name.startswith("..") and link.name not in files:
            link.unlink()
    for name in files:
        if not (directory / name).is_symlink():
            (directory / name).symlink_to(f"..data/{name}")
    if old and not keep_old:
        shutil.rmtree(old)
    return directory
