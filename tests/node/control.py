"""A whole control plane. It runs outside the guest, where it is fast."""

import subprocess

from tests.lab import TOOLS
from tests.lab.cluster import Cluster
from tests.lab.process import Process
from tests.node import API_SERVICE_ADDRESS, CONTROL_ADDRESS, GUEST_ADDRESS, SERVICE_RANGE


class ControlPlane(Cluster):
    """One self-signed certificate is the authority, and serves the API server and the kubelet."""

    def __init__(self, directory):
        super().__init__(directory)
        self.key = self.ca.with_suffix(".key")
        self.scheduler = None

    def node_flags(self):
        return [
            "--bind-address=0.0.0.0",
            f"--advertise-address={CONTROL_ADDRESS}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            f"--tls-cert-file={self.ca}",
            f"--tls-private-key-file={self.key}",
            f"--kubelet-client-certificate={self.ca}",
            f"--kubelet-client-key={self.key}",
            "--kubelet-preferred-address-types=InternalIP",
        ]

    def __enter__(self):
        self._make_certificate()
        super().__enter__()
        shared = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self.manager = Process(
            [
                TOOLS / "kube-controller-manager",
                *shared,
                f"--root-ca-file={self.ca}",
                f"--service-account-private-key-file={self.directory}/accounts.key",
                # The default is a directory of the machine's, which it would create.
                f"--flex-volume-plugin-dir={self.directory}/plugins",
                # A starved guest may report late. That must not make its pods unready.
                "--node-monitor-grace-period=1h",
            ],
            self.directory / "manager.log",
        )
        self.scheduler = Process(
            [TOOLS / "kube-scheduler", *shared], self.directory / "scheduler.log"
        )
        return self

    def __exit__(self, *failure):
        if self.scheduler:
            self.scheduler.stop()
        super().__exit__(*failure)

    def _make_certificate(self):
        addresses = ("127.0.0.1", CONTROL_ADDRESS, GUEST_ADDRESS, API_SERVICE_ADDRESS)
        names = ",".join(f"IP:{address}" for address in addresses)
        self.ca.parent.mkdir()
        subprocess.run(
            [
                *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=lab"),
                *("-addext", f"subjectAltName={names}", "-keyout", self.key, "-out", self.ca),
            ],
            check=True,
            capture_output=True,
        )
