"""Lists the reasons why nginx may not use a backend's newest pod addresses.

With WAITING, only some requests are kept from new pods. With any other reason, the backend keeps
the ingress controller's addresses. `status` and the metrics show these values, so they are public.
"""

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
    NO_ROOM = "dict-full"
    REJECTED = "rejected"
    WAITING = "waiting-for-rules"


# These reasons are normal and need nothing from the operator, so `status` only counts them.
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
    Reason.EXCLUDED: "its namespace is in the deny list",
    Reason.TOPOLOGY_UNKNOWN: "it has zone hints, and the controller's flags or zone are unknown",
    Reason.UNREADABLE: "its Service, one of its slices or its definition cannot be read",
    Reason.TOO_LARGE: "it has more endpoints than the limit",
    Reason.NO_ROOM: "its list does not fit in the shared dict",
    Reason.REJECTED: "nginx has rejected its entry",
    Reason.WAITING: "some requests may not use its new pods until nginx has loaded their rules",
}
