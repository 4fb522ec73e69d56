"""Credentials, TLS, proxies and address families."""

import http.client
import shutil
import ssl

import pytest

from endpointsync.cluster import credentials
from tests.lab import cluster
from tests.lab.apps import A, B
from tests.lab.kubelet import project
from tests.lab.pods import has_ipv6
from tests.lab.process import until
from tests.lab.relay import Relay
from tests.lab.sidecar import CLUSTER_RULES, OWN_RULES, account
from tests.lab.tamper import Tamper, make_certificate


@pytest.fixture
def secrets():
    yield credentials.SERVICE_ACCOUNT  # the lab has a /run of its own
    shutil.rmtree(credentials.SERVICE_ACCOUNT, ignore_errors=True)


def in_cluster(sidecar, host, port):
    sidecar.env |= {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": str(port)}
    sidecar.env["KUBECONFIG"] = "/nonexistent"


def follows(app, sidecar):
    app.set([B])
    sidecar.acknowledged(app.backend, B)
    return until(lambda: sidecar.health() == "ok")


@pytest.mark.parametrize("source", ["in cluster", "kubeconfig"])
def test_a_swapped_token_and_ca_are_used(lab, sidecar, start, tamper, secrets, tmp_path, source):
    app = lab.app("web", [A])
    project(secrets, {"token": lab.token + "\n", "ca.crt": tamper.ca.read_text()})
    if source == "in cluster":
        in_cluster(sidecar, "127.0.0.1", tamper.server_address[1])
    else:
        sidecar.use(tamper.url, secrets / "ca.crt", tokenFile=str(secrets / "token"))
    sidecar.rely_on_file_events()
    start(lease_seconds=4)

    # The old token and CA stay valid, so no failure prompts the reread.
    token = lab.cluster.account_token("ingress", "sidecar")
    ca, certificate = make_certificate(tmp_path, "next")
    project(secrets, {"token": token, "ca.crt": tamper.ca.read_text() + ca.read_text()})
    until(lambda: tamper.requests[-1].headers["Authorization"].endswith(token))
    tamper.certificate, seen = certificate, len(tamper.requests)
    until(lambda: len(tamper.requests) > seen + 2)
    assert follows(app, sidecar)
    assert sidecar.metric("api_errors_total") == 0


def test_a_403_names_the_missing_permission(lab, ingress, sidecar):
    app = lab.app("web", [A])
    rules = [CLUSTER_RULES[0], CLUSTER_RULES[1] | {"verbs": ["list"]}]
    token = account(lab.cluster, "blind", rules, OWN_RULES)
    sidecar.use(lab.cluster.url, lab.cluster.ca, token=token)
    ingress.sync()
    sidecar.start(healthy=False)
    until(lambda: sidecar.health().startswith("no permission to watch endpointslices"))
    doctor = sidecar.command("doctor")
    assert doctor.returncode == 1 and "no permission to watch endpointslices" in doctor.stdout
    lab.cluster.patch("ClusterRole", None, "blind", {"rules": CLUSTER_RULES})
    assert follows(app, sidecar)


def test_an_old_ca_works_but_a_wrong_ca_or_host_does_not(lab, ingress, sidecar, tmp_path):
    app = lab.app("web", [A])
    ingress.sync()
    ca, certificate = make_certificate(tmp_path, "old", old_style=True)
    stranger, _ = make_certificate(tmp_path, "stranger")
    with Tamper(lab.cluster, certificate) as server:
        strict = ssl.create_default_context(cafile=ca)
        strict.verify_flags |= ssl.VERIFY_X509_STRICT  # the default from Python 3.13 on
        with pytest.raises(ssl.SSLCertVerificationError, match="Key Identifier"):
            http.client.HTTPSConnection(*server.server_address, context=strict).connect()

        by_name = server.url.replace("127.0.0.1", "localhost")
        for url, trusted in ((server.url, stranger), (by_name, ca)):
            sidecar.use(url, trusted)
            sidecar.start(healthy=False)
            until(lambda: "CERTIFICATE_VERIFY_FAILED" in sidecar.health())
            sidecar.stop()
        assert not server.requests
        sidecar.use(server.url, ca)
        sidecar.start()
        assert follows(app, sidecar)


@pytest.mark.parametrize("no_proxy", ["", "example.test, 127.0.0.0/8"])
def test_a_proxy_carries_only_calls_to_the_api_server(lab, sidecar, start, no_proxy):
    app = lab.app("web", [A])
    with Relay(as_proxy=True) as proxy:
        url = f"http://127.0.0.1:{proxy.port}"
        sidecar.env |= {
            "HTTPS_PROXY": url,
            "HTTP_PROXY": url,
            "http_proxy": url,
            "NO_PROXY": no_proxy,
        }
        start()
        assert follows(app, sidecar)
        assert sidecar.command("status").returncode == 0
    assert set(proxy.proxied) == (set() if no_proxy else {f"CONNECT 127.0.0.1:{cluster.PORT}"})


@pytest.mark.skipif(not has_ipv6(), reason="this kernel has no IPv6")
def test_the_api_server_may_have_an_ipv6_address(lab, sidecar, start, secrets, tmp_path):
    app = lab.app("web", [A])
    ca, certificate = make_certificate(tmp_path, "six", "IP:::1")
    with Tamper(lab.cluster, certificate, "::1") as server:
        project(secrets, {"token": lab.token, "ca.crt": ca.read_text()})
        in_cluster(sidecar, "::1", server.server_address[1])
        start()
        assert follows(app, sidecar)


def test_the_host_may_have_no_ipv6(lab, sidecar, start):
    """The sidecar's sockets fail as they do under a kernel that is built without it."""
    app = lab.app("web", [A])
    sidecar.prelude("""
        import errno, socket, sys
        def refuse(event, arguments):
            if event == "socket.__new__" and arguments[1] == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
        sys.addaudithook(refuse)
    """)
    start(health_addr=f"localhost:{sidecar.port}")
    assert follows(app, sidecar)


def test_missing_credentials_are_reported_and_waited_for(lab, ingress, sidecar):
    app = lab.app("web", [A])
    ingress.sync()
    sidecar.kubeconfig.unlink()
    sidecar.start(healthy=False)
    until(lambda: "there is no kubeconfig" in sidecar.health())
    sidecar.use(lab.cluster.url, lab.cluster.ca)
    assert follows(app, sidecar)
