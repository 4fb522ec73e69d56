"""The built package, away from the checkout."""

import os
import subprocess
import sys
import zipfile

from tests.lab import ROOT
from tests.lab.apps import A, B


def test_the_wheel_alone_does_the_main_job(lab, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {
        "endpointsync"
    }
    install = ["install", "-q", "--no-index", "--no-deps", "--target", tmp_path / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    merge = [tmp_path / "site/bin/endpointsync", "helm-values", "--image", "any"]
    environ = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert b"startupProbe" in subprocess.check_output(merge, input=b"{}", env=environ)
    app = lab.app("web", [A])
    with lab.pod() as (ingress, sidecar):
        sidecar.program = (tmp_path / "site/bin/endpointsync",)
        sidecar.env["PYTHONPATH"] = str(tmp_path / "site")
        (tmp_path / "site/endpointsync/lua/marker.lua").write_text("")
        sidecar.install()
        assert (ingress.mount / "marker.lua").exists()  # so the checkout played no part
        ingress.sync()
        sidecar.start()
        app.set([B])
        sidecar.acknowledged(app.backend, B)
        assert ingress.served(app.host) == {B}
