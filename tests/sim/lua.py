"""One LuaJIT for all the seeds that a process plays, and the volume that has our Lua."""

import hashlib
import shutil
import zlib
from pathlib import Path

import lupa

from endpointsync.commands.install import install
from endpointsync.config.settings import Settings
from tests.sim.clock import UNIX_OFFSET

with lupa.allow_lua_module_loading():  # cjson is a C module, which needs LuaJIT's symbols
    from lupa.luajit21 import LuaRuntime

ENCODING = "latin-1"  # which gives each byte a character
MOST_BYTES = 2**18  # of one value in a shared dict
_HERE = Path(__file__).parent


class Lua:
    """`workers` has the functions of workers.lua."""

    def __init__(self, root):
        self.conf, self.volume = root / "nginx.conf", root / "lua/cjson"
        self.on_error = lambda text: None  # is given what nginx would log as an error
        install(Settings(lua_dir=self.volume))
        self._installed = set(self.volume.iterdir())
        self._runtime = runtime = LuaRuntime(encoding=ENCODING)
        self.table = runtime.table_from
        libraries = Path("/usr/lib").glob("*/lua/5.1")
        runtime.globals().package.cpath = ";".join(f"{each}/?.so" for each in libraries)
        python = {
            "md5": lambda text: hashlib.md5(text.encode(ENCODING)).hexdigest(),
            "sha1": lambda text: hashlib.sha1(text.encode(ENCODING)).hexdigest(),
            "crc32": lambda text: zlib.crc32(text.encode(ENCODING)),
            "complain": lambda text: self.on_error(text),
            "most_bytes": MOST_BYTES,
            "unix_offset": UNIX_OFFSET,
        }
        fake = self._run("ngx.lua", self.table(python))
        self.workers = self._run(
            "workers.lua", fake, str(self.volume), str(_HERE.parent / "lab/standin")
        )

    def _run(self, name, *arguments):
        return self._runtime.execute((_HERE / name).read_text(), *arguments, name=f"@{name}")

    def clear_volume(self):
        """Removes what the last seed's sidecar has left there."""
        for path in set(self.volume.iterdir()) - self._installed:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
