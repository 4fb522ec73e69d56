"""Running an nginx: Debian's, or the one from the prepared directory."""

import subprocess

from tests.lab import UPSTREAM
from tests.lab.process import Process

_MODULES = """
load_module /usr/lib/nginx/modules/ndk_http_module.so;
load_module /usr/lib/nginx/modules/ngx_http_lua_module.so;
"""


def program(upstream):
    return UPSTREAM / "usr/bin/nginx" if upstream else "nginx"


def temp_paths(upstream=False):
    """Keeps temporary files in the prefix. The image's nginx lacks some of these modules."""
    built = subprocess.run([program(upstream), "-V"], capture_output=True, text=True).stderr
    names = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    present = [name for name in names if f"--without-http_{name}_module" not in built]
    return "".join(f"{name}_temp_path {name};" for name in present)


def upstream_environment():
    libraries = UPSTREAM / "usr/local/lib/lua"
    return {"LUA_PATH": f"{libraries}/?.lua;;", "LUA_CPATH": f"{libraries}/?.so;;"}


def preamble(upstream=False):
    head = "daemon off; pid nginx.pid; events { worker_connections 8192; }"
    return ("" if upstream else _MODULES) + head


def write_conf(directory, body, upstream=False):
    draft = directory / "nginx.conf.new"
    draft.write_text(preamble(upstream) + body)
    draft.replace(directory / "nginx.conf")


def start(directory, upstream=False, env=None, conf="nginx.conf"):
    command = [program(upstream), "-p", directory, "-c", conf, "-e", "stderr"]
    env = (upstream_environment() if upstream else {}) | (env or {})
    return Process(command, directory / "nginx.log", env)
