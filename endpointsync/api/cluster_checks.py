"""Makes the checks of `endpointsync doctor` that need the API server: the ingress controller's
flags and version, the RBAC permissions, and the snippets in the controller's ConfigMap.

The sidecar normally makes them for the command, at /cluster-checks, because it has already loaded
the Kubernetes client, which takes much memory.

*Rules* are the objects that decide how nginx treats a request: Ingresses, their Secrets and the
controller's ConfigMaps. The sidecar watches them so that, with the setting `rules_first`, it can
keep requests from new pods until nginx has loaded a changed rule.
"""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from endpointsync.api.check import Check, check
from endpointsync.cluster import own_pod
from endpointsync.cluster.api import Api, ApiError, Scope, collection
from endpointsync.cluster.own_pod import Controller
from endpointsync.config.settings import Settings
from endpointsync.model.objects import Kind
from endpointsync.nginx import channel
from endpointsync.nginx.snippets import has_include, include_line

# The oldest and newest releases of ingress-nginx that pass the version check.
_OLDEST, _NEWEST = (1, 9), (1, 15)


async def _permissions(api: Api, scopes: list[Scope], settings: Settings) -> AsyncIterator[Check]:
    """Tries to list and to watch each kind that the sidecar needs.

    A failure for Services or EndpointSlices (`affects_endpoints`) fails the check. So does one for
    Ingresses or ConfigMaps, unless `rules_first` is off. The sidecar can do without IngressClasses
    and Secrets, so those give at most a warning.
    """
    fix = "run under the controller's ServiceAccount; with a scoped one, see WATCH_NAMESPACE"
    for scope in scopes:
        kind, problem = scope.kind, ""
        path = collection(kind, scope.namespace)
        try:
            page, _ = await api.get(f"list {kind.plural}", path, {"limit": "1", **scope.selectors})
            watch = {"watch": "true", "resourceVersion": page["metadata"]["resourceVersion"]}
            async with api.open(f"watch {kind.plural}", path, watch | scope.selectors, 10):
                pass
        except ApiError as error:
            problem = str(error)
        if problem and kind is Kind.CLASS:
            yield Check("permissions", "warning", f"{problem}; every class counts", fix)
        elif problem and not (kind.affects_endpoints or settings.rules_first):
            yield Check("permissions", "skipped", problem)
        elif problem and kind is Kind.SECRET:
            detail = f"{problem}; routes with auth-secret or auth-tls-secret move at stock's speed"
            yield Check("permissions", "warning", detail, fix)
        else:
            problem += "; every backend waits for its rules" * bool(
                problem and not kind.affects_endpoints
            )
            yield check("permissions", problem, f"may list and watch {kind.plural}", fix)


def _rules(found: Controller) -> Iterator[Check]:
    """Warns if the sidecar does not know which ConfigMap is the controller's."""
    if not (found.configmap or found.has_no_configmap):
        watched = [each.namespace for each in found.configmaps if each.kind is Kind.CONFIGMAP]
        detail = "the controller's --configmap is not known, so " + (
            f"a change of any ConfigMap in {watched[0]} holds new pods back"
            if watched
            else "no pod is held back for a change in it"
        )
        fix = "set ENDPOINTSYNC_CONTROLLER_CONFIGMAP to its namespace/name"
        yield Check("configmap", "warning", detail, fix)


async def _snippets(api: Api, found: Controller, settings: Settings) -> AsyncIterator[Check]:
    """Checks that the controller's ConfigMap includes our nginx configuration, in http-snippet and,
    if TCP and UDP are set up, in stream-snippet."""
    namespace, _, name = (found.configmap or "").partition("/")
    try:
        if not name:
            raise ApiError("the controller's --configmap is not known")
        path = f"/api/v1/namespaces/{namespace}/configmaps/{name}"
        data = (await api.get("get configmaps", path))[0].get("data") or {}
    except ApiError as error:
        yield Check("snippets", "skipped", str(error))
        return
    for plane in channel.urls(settings):
        key, line = f"{plane}-snippet", include_line(plane)
        problem = "" if has_include(data.get(key, ""), plane) else f"{key} lacks our include"
        fix = f"add `{line}` to {key} in the ConfigMap {found.configmap}"
        yield check("snippets", problem, f"{key} includes ours", fix)


def _controller(found: Controller) -> Iterator[Check]:
    fix = "set POD_NAME and POD_NAMESPACE, or ENDPOINTSYNC_TOPOLOGY_ROUTING and ENDPOINTSYNC_ZONE"
    if found.zone is None and not found.note:
        yield Check("controller flags", "skipped", "unknown; ENDPOINTSYNC_TOPOLOGY_ROUTING")
    else:
        unknown = found.note if found.zone is None else ""
        watches = f"watches {found.namespace or 'every namespace'}"
        yield check("controller flags", unknown, watches, fix)
    if found.version is None:
        yield Check("controller version", "skipped", "unknown; ENDPOINTSYNC_CONTROLLER_VERSION")
        return
    version = ".".join(map(str, found.version))
    untested = "" if _OLDEST <= found.version[:2] <= _NEWEST else f"{version} is not tested"
    yield check("controller version", untested, version, "use ingress-nginx 1.9 to 1.15")


async def examine(settings: Settings, needs_secrets: bool = False) -> dict[str, Any]:
    """Runs all the checks. The result also has the URL of nginx's status port, which the
    controller's flags may have moved.

    It uses an API client of its own, so that it takes no connection from the sidecar's watches.
    """
    checks: list[Check] = []
    nginx_url, api = settings.nginx_url, Api()
    try:
        found = await own_pod.discover(api, settings)
        nginx_url = found.nginx_url
        checks += [*_controller(found), *_rules(found)]
        scopes = found.scopes + [Scope(Kind.SECRET, found.namespace)] * needs_secrets
        checks += [each async for each in _permissions(api, scopes, settings)]
        checks += [each async for each in _snippets(api, found, settings)]
    except ApiError as error:
        fix = "mount the ServiceAccount's token, and let the pod reach the API server"
        checks.append(Check("api server", "failed", str(error), fix))
    finally:
        await api.close()
    return {"nginx_url": nginx_url, "checks": [each._asdict() for each in checks]}
