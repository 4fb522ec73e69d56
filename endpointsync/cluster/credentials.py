"""Loads the API server's address and the credentials for it.

In a pod they come from the service account, and elsewhere from the kubeconfig. The official
Kubernetes client only parses them: the sidecar makes its requests with aiohttp.
"""

import os
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# The sidecar watches the credentials' files and loads them when they change. It also loads them
# once they are this old, in case that watch fails, and to renew tokens from exec plugins.
_REREAD_SECONDS = 60


@dataclass(frozen=True)
class Credentials:
    server: str
    authorization: str | None
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None
    directories: frozenset[Path]  # The directories to watch for a rotated token or certificate.
    # When to load the credentials again, on the monotonic clock.
    good_until: float


def proxy_for(server: str, environ: Mapping[str, str]) -> str | None:
    """Returns the proxy that HTTPS_PROXY or HTTP_PROXY names for this server, unless NO_PROXY
    exempts the server."""
    from kubernetes.client.rest import should_bypass_proxies

    scheme = urlsplit(server).scheme
    proxy = (environ.get(f"{scheme.upper()}_PROXY") or environ.get(f"{scheme}_proxy", "")).strip()
    exempt = environ.get("NO_PROXY") or environ.get("no_proxy", "")
    if not proxy or should_bypass_proxies(server, exempt):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _tls(client: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=client.ssl_ca_cert)
    # Python 3.13 turns this on, and it rejects old cluster CAs that lack key identifiers.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if client.cert_file:
        context.load_cert_chain(client.cert_file, client.key_file)
    if not client.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def load() -> Credentials:
    """Loads the credentials. It blocks, because it reads files and may run an exec plugin."""
    # The client is imported here because that is slow, and most commands have no use for it.
    from kubernetes.client import Configuration
    from kubernetes.config import kube_config, load_incluster_config

    client = Configuration(proxy="")
    if os.environ.get("KUBERNETES_SERVICE_HOST"):
        load_incluster_config(client, try_refresh_token=False)
        files = [SERVICE_ACCOUNT / "token"]
    else:
        paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
        files = [Path(path).expanduser() for path in paths.split(os.pathsep) if path]
        if not any(file.exists() for file in files):
            raise FileNotFoundError(f"not in a cluster, and there is no kubeconfig at {paths}")
        merged = kube_config.KubeConfigMerger(paths).config
        kube_config.KubeConfigLoader(merged, config_base_path=None).load_and_set(client)
        for user in merged.safe_get("users") or ():
            if token_file := (user.value.get("user") or {}).get("tokenFile"):
                files.append(Path(user.path).parent / token_file)
        # Inline certificates become temporary files, which never change.
        inline = set(kube_config._temp_files.values())
        files += [Path(f) for f in (client.ssl_ca_cert, client.cert_file) if f and f not in inline]
    authorization = client.api_key.get("BearerToken")
    return Credentials(
        server=client.host,
        authorization=authorization.strip() if authorization else None,
        tls=_tls(client),
        server_name=client.tls_server_name,
        proxy=client.proxy or proxy_for(client.host, os.environ),
        directories=frozenset(file.absolute().parent for file in files),
        good_until=time.monotonic() + _REREAD_SECONDS,
    )
