"""Running an nginx: Debian's, or the one from the prepared directory."""

from tests.lab import UPSTREAM
from tests.lab.process import Process

_MODULES = """
load_module /usr/lib/nginx/modules/ndk_http_module.so;
load_module /usr/lib/nginx/modules/ngx_http_lua_module.so;
"""
TEMP_PATHS = "".join(
    f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
)


def upstream_environment():
    libraries = UPSTREAM / "usr/local/lib/lua"
    return {"LUA_PATH": f"{libraries}/?.lua;;", "LUA_CPATH": f"{libraries}/?.so;;"}


def write_conf(directory, body, upstream=False):
    head = "daemon off; pid nginx.pid; events { worker_connections 8192; }"
    draft = directory / "nginx.conf.new"
    draft.write_text(("" if upstream else _MODULES) + head + body)
    draft.replace(directory / "nginx.conf")


def start(directory, upstream=False, env=None):
    program = UPSTREAM / "usr/bin/nginx" if upstream else "nginx"
    command = [program, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    env = (upstream_environment() if upstream else {}) | (env or {})
    return Process(command, directory / "nginx.log", env)
