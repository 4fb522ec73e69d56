"""Why a backend is not served from a freshly computed list. Status and metrics show these."""

import enum


class Reason(enum.StrEnum):
    DEFAULT_BACKEND = "default-backend"
    EXTERNAL_NAME = "external-name"
    SERVICE_UPSTREAM = "service-upstream"
    NO_SERVICE = "no-service"
    UNCONFIRMED = "unconfirmed"
    AMBIGUOUS = "ambiguous"
    UNPROVEN = "unproven"
    EXCLUDED = "namespace-excluded"
    TOPOLOGY_UNKNOWN = "topology-unknown"
    UNREADABLE = "unreadable"
    TOO_LARGE = "too-large"
    STALE = "stale"
    NO_ROOM = "dict-full"
    REJECTED = "rejected"
    SERVICE_GONE = "service-gone"
    PORT_GONE = "port-gone"
    NO_SLICES = "no-slices"
    PORT_MISMATCH = "port-mismatch"
    CANARY_HOLD = "canary-hold"


# Objects look like this halfway through a rename, so the last list stays, if there is one.
IN_TRANSITION = frozenset(
    {Reason.SERVICE_GONE, Reason.PORT_GONE, Reason.NO_SLICES, Reason.PORT_MISMATCH}
)

# These are as they should be, so `status` only counts them.
NO_ACTION = frozenset(
    {Reason.DEFAULT_BACKEND, Reason.EXTERNAL_NAME, Reason.SERVICE_UPSTREAM}
    | {Reason.EXCLUDED, Reason.UNPROVEN}
)

MEANING = {
    Reason.DEFAULT_BACKEND: "default backends always stay with the controller",
    Reason.EXTERNAL_NAME: "the Service is of type ExternalName",
    Reason.SERVICE_UPSTREAM: "service-upstream sends its traffic to the cluster IP",
    Reason.NO_SERVICE: "the controller found no Service for it",
    Reason.UNCONFIRMED: "no Service of that name has the spec that the controller sent",
    Reason.AMBIGUOUS: "more than one Service could be the one that the controller means",
    Reason.UNPROVEN: "it is headless, and the controller has yet to list one of its pods",
    Reason.EXCLUDED: "the namespace allow or deny list leaves it out",
    Reason.TOPOLOGY_UNKNOWN: "it has zone hints, and the controller's flags or zone are unknown",
    Reason.UNREADABLE: "its Service, one of its slices or its definition cannot be read",
    Reason.TOO_LARGE: "it has more endpoints than the limit",
    Reason.STALE: "the controller has news of it, and no read has confirmed our list",
    Reason.NO_ROOM: "its list does not fit in the shared dict",
    Reason.REJECTED: "nginx has rejected its entry",
    Reason.SERVICE_GONE: "its Service no longer exists",
    Reason.PORT_GONE: "its Service has no such port",
    Reason.NO_SLICES: "its Service has a selector but no slice",
    Reason.PORT_MISMATCH: "pods are ready, but no slice has the Service's port",
    Reason.CANARY_HOLD: "new pods wait until the controller has posted the canary's rules",
}
