"""What makes the guest a node: containerd, the kubelet and kube-proxy, with their settings."""

import json

from tests.lab.cluster import PORT, write_kubeconfig
from tests.node import CONTROL_ADDRESS, GUEST_ADDRESS, NGINX_IMAGE, POD_RANGE

_CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{NGINX_IMAGE}"
enable_unprivileged_ports = true
cni.bin_dir = "/usr/lib/cni"
"""
_BRIDGE = {
    "type": "bridge",
    "bridge": "pods",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": POD_RANGE},
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "tlsCertFile": "/lab/lab.crt",
    "tlsPrivateKeyFile": "/lab/lab.key",
    "authentication": {"x509": {"clientCAFile": "/lab/lab.crt"}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": ["127.0.0.1"],  # there is none, but the controller needs a resolver's address
    "imageGCHighThresholdPercent": 100,  # an image that it removed could not be pulled again
    "runtimeRequestTimeout": "10m",
    "syncFrequency": "15s",  # how soon a changed ConfigMap reaches its volumes
}


def start_containerd(guest):
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [_BRIDGE]}
    guest.write("/etc/cni/net.d/pods.conflist", json.dumps(network))
    guest.write("/etc/containerd/config.toml", _CONTAINERD)
    guest.spawn("containerd")
    guest.run("ctr --connect-timeout 5m version")


def start_kubernetes(guest, cluster):
    server = f"https://{CONTROL_ADDRESS}:{PORT}"
    draft = write_kubeconfig(guest.directory / "agent", server, "/lab/lab.crt", token=cluster.token)
    guest.write("/lab/kubeconfig", draft.read_text())
    guest.write("/lab/lab.crt", cluster.ca.read_text())
    guest.write("/lab/lab.key", cluster.key.read_text())
    guest.write("/lab/kubelet.json", json.dumps(_KUBELET))
    access = "--kubeconfig=/lab/kubeconfig"
    flags = ["--config=/lab/kubelet.json", f"--node-ip={GUEST_ADDRESS}"]
    guest.spawn("kubelet", access, *flags, "--housekeeping-interval=60s")
    guest.spawn("kube-proxy", access, "--conntrack-max-per-core=0")
