"""An application whose pods answer with their own names. It runs on the controller's image."""

from tests.lab.apps import CLASS, ingress_with, rule
from tests.smoke import wait

HOST = "web.shop.test"
NGINX_CONF = """
daemon off; pid /tmp/nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path /tmp/body; proxy_temp_path /tmp/proxy; fastcgi_temp_path /tmp/fastcgi;
    server { listen 8080; return 200 $hostname; }
}
"""
_SECURITY_CONTEXT = {
    "runAsNonRoot": True,
    "runAsUser": 101,
    "allowPrivilegeEscalation": False,
    "seccompProfile": {"type": "RuntimeDefault"},
    # The published nginx has this as a file capability, and cannot start without it.
    "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
}


def deployment(namespace, colour, image, replicas=1):
    container = {
        "name": "web",
        "image": image,
        "args": ["sh", "-c", 'echo "$CONF" >/tmp/conf && exec nginx -e stderr -c /tmp/conf'],
        "env": [{"name": "CONF", "value": NGINX_CONF}],
        "securityContext": _SECURITY_CONTEXT,
        "readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 3, "timeoutSeconds": 30},
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "15"]}}},
    }
    labels = {"colour": colour}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"namespace": namespace, "name": colour},
        "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
    }


def service(namespace, colour):
    ports = [{"name": "http", "port": 80, "targetPort": 8080}]
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": namespace, "name": "web"},
        "spec": {"selector": {"colour": colour}, "ports": ports},
    }


def ingress(namespace, ingress_class):
    return _of_class(ingress_with(namespace, "web", [rule(HOST, "web")]), ingress_class)


def broken_ingress(namespace, ingress_class):
    """Its path is no regular expression, so nginx refuses each nginx.conf that has it."""
    broken = rule("broken.test", "broken", 80, "/(", "ImplementationSpecific")
    body = ingress_with(namespace, "broken", [broken], {"use-regex": "true"})
    return _of_class(body, ingress_class)


def _of_class(body, ingress_class):
    """A controller that may not list IngressClasses reads only the annotation, so it has both."""
    body["metadata"]["annotations"][CLASS] = body["spec"]["ingressClassName"] = ingress_class
    return {"apiVersion": "networking.k8s.io/v1", **body}


def await_pods(terminal, namespace, colour):
    return wait(lambda: terminal.rolled_out(namespace, colour))


def roll(terminal, namespace, colour):
    """Replaces the pods, and returns the new ones when the old ones are gone."""
    terminal.kubectl("-n", namespace, "rollout", "restart", f"deployment/{colour}")
    return await_pods(terminal, namespace, colour)
