"""Building and running images with buildah, which needs no daemon and no container runtime."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

from tests.lab import UPSTREAM
from tests.node import CACHE, NGINX_IMAGE, REGISTRY

BASE_IMAGE = f"{REGISTRY}/base:lab"
_PIP_CONF = "[global]\nno-index = true\nfind-links = /wheels\n"
# The chart's preStop hook, which the prepared directory lacks. The container's end ends it.
_WAIT_SHUTDOWN = "#!/bin/sh\nkill -TERM 1\nexec sleep 300\n"
_CONTROLLER_WRITES = "/etc/nginx /etc/ingress-controller/telemetry /tmp/nginx /usr/local/nginx"


class Images:
    """A store of its own, in the directory."""

    def __init__(self, directory):
        self.directory = directory

    def _command(self, *arguments):
        store = [f"--root={self.directory}/store", f"--runroot={self.directory}/run"]
        return ["buildah", "--storage-driver=vfs", *store, *map(str, arguments)]

    def _buildah(self, *arguments):
        done = subprocess.run(self._command(*arguments), capture_output=True, text=True)
        assert done.returncode == 0, f"buildah {arguments}:\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    @contextlib.contextmanager
    def _container(self, image):
        container = self._buildah("from", "--pull-never", image)
        try:
            yield container
        finally:
            self._buildah("rm", container)

    def _shell(self, container, script):
        self._buildah("run", "--isolation=chroot", "--user=0", container, "sh", "-ec", script)

    def make_base(self):
        """Stands in for python:*-slim. Its pip installs the wheels that `prepare` has fetched."""
        with self._container("scratch") as container:
            self._buildah("add", container, CACHE / "base/root.tar", "/")
            Path(self._buildah("mount", container), "etc/pip.conf").write_text(_PIP_CONF)
            self._buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
            self._buildah("commit", container, BASE_IMAGE)

    def make_nginx(self):
        """Debian's nginx and, if the lab has it, the prepared directory."""
        with self._container("scratch") as container:
            self._buildah("add", container, CACHE / "nginx/root.tar", "/")
            root = Path(self._buildah("mount", container))
            (root / "wait-shutdown").write_text(_WAIT_SHUTDOWN)
            (root / "wait-shutdown").chmod(0o755)
            # Debian's nginx needs these. The controller's has no directives to move them with.
            for module in ("uwsgi", "scgi"):
                (root / "var/lib/nginx" / module).mkdir(exist_ok=True)
            self._buildah("config", "--env=PATH=/usr/bin:/usr/sbin", container)
            if UPSTREAM:
                self._add_controller(container, root)
            start = ['--entrypoint=["dumb-init", "--"]', "--cmd=sleep infinity"]
            self._buildah("config", *start, container)
            self._buildah("commit", container, NGINX_IMAGE)

    def _add_controller(self, container, root):
        self._buildah("copy", container, UPSTREAM, "/")
        linked = subprocess.check_output(["ldd", UPSTREAM / "usr/bin/nginx"], text=True)
        for name, file in re.findall(r"(\S+) => (/\S+)", linked):
            if not (root / file[1:]).exists():
                (root / "usr/lib" / name).write_bytes(Path(file).read_bytes())
        self._shell(
            container,
            f"""
            mkdir -p {_CONTROLLER_WRITES}
            chown -R 101:82 {_CONTROLLER_WRITES} /etc/ingress-controller
            ln -sf /dev/stdout /var/log/nginx/access.log
            ln -sf /dev/stderr /var/log/nginx/error.log
            """,
        )
        lua = ["--env=LUA_PATH=/usr/local/lib/lua/?.lua;;"]
        lua += ["--env=LUA_CPATH=/usr/local/lib/lua/?.so;;"]
        self._buildah("config", *lua, "--workingdir=/etc/nginx", container)

    def build(self, name, context, arguments):
        self._buildah(
            *("build", "--isolation=chroot", "--pull-never", f"--tag={name}"),
            *(f"--build-arg={each}" for each in arguments),
            *(f"--build-arg=BASE_IMAGE={BASE_IMAGE}", f"--volume={CACHE}/wheels:/wheels:ro"),
            context,
        )

    def describe(self, image):
        return json.loads(self._buildah("inspect", "--type=image", image))["OCIv1"]["config"]

    def has(self, image):
        return image in self._buildah("images", "--format={{.Name}}:{{.Tag}}").split()

    def derive(self, name, image, script):
        """Makes another image, changed by a shell script."""
        with self._container(image) as container:
            self._shell(container, script)
            self._buildah("commit", container, name)

    def run(self, image, arguments, entrypoint=None, **options):
        """Runs it outside the guest, as the image's user. The options are subprocess.run's."""
        words = [*(entrypoint or self.describe(image)["Entrypoint"]), *arguments]
        with self._container(image) as container:
            command = self._command("run", "--isolation=chroot", "--", container, *words)
            return subprocess.run(command, **options)

    def push(self, image, guest):
        archive = self.directory / "image.tar"
        self._buildah("push", image, f"docker-archive:{archive}:{image}")
        with archive.open("rb") as feed:
            archive.unlink()
            guest.run("ctr --namespace k8s.io images import -", feed)
