"""Works out which Service an nginx backend stands for.

The backend's name does not tell: the Services a/b-c and a-b/c both give a-b-c-80. The ingress
controller's record of the backend has the Service's spec, but not its name. So a Service counts
only if its *identity* matches that spec. The identity is the cluster IP or, for a headless Service,
a digest of the selector and ports. A wrong match would send one tenant's requests to another
tenant's pods.

Once confirmed, the *binding* follows that namespace and name, even if the Service is deleted and
recreated, for as long as the controller sends an identity that this Service has had.
"""

from typing import NamedTuple

from endpointsync.model import peers
from endpointsync.model.cache import Cache
from endpointsync.model.controller_backends import ControllerBackend
from endpointsync.model.objects import HEADLESS
from endpointsync.model.reasons import Reason

_MAX_IDENTITIES = 6


class Binding(NamedTuple):
    """The Service that a backend is confirmed to stand for."""

    service: str
    # First the identity that the controller has sent, then the Service's present one, then earlier
    # ones. An nginx worker may have a controller backend with any of them, because the controller
    # can be late, and a worker that outlives a reload gets no more updates.
    identities: tuple[str, ...]


def _has_listed_pod(controller_backend: ControllerBackend, service: str, cache: Cache) -> bool:
    listed = set(map(peers.address_of, controller_backend.peers.split()))
    return any(e.address in listed for each in cache.slices(service) for e in each.endpoints)


def may_have_had_twin(identity: str, stem: str, unseen: bool, cache: Cache) -> bool:
    """Whether the controller could mean a headless Service that no longer has this identity.

    Two headless Services with colliding names can have the same selector and ports. If the one that
    the controller means is deleted, its *twin* looks like the only match. `unseen` says that such a
    deletion could have happened before the sidecar began to watch.
    """
    # With fewer than three dashes, a name splits into namespace, Service and port in only one way.
    if not identity.startswith(HEADLESS) or stem.count("-") < 3:
        return False
    return unseen or any(
        theirs == identity and stem.startswith(key.replace("/", "-") + "-")
        for key, theirs in cache.former_headless
    )


def bind(
    controller_backend: ControllerBackend,
    stem: str,
    previous: Binding | None,
    is_ambiguous: bool,
    cache: Cache,
) -> Binding | Reason:
    """Returns the backend's binding, or the reason why no Service can be confirmed.

    `stem` is the backend's name as "<namespace>-<service>-<port>". `is_ambiguous` says that the
    identity has matched two Services, or may have. The controller may still mean the one that has
    gone, so the other counts only once the controller lists one of its pods.
    """
    if controller_backend.reason:
        return controller_backend.reason
    identity = controller_backend.identity
    candidates = {each.key: each.identity for each in cache.candidates(stem)}
    matches = {key for key, theirs in candidates.items() if theirs == identity}
    if previous and identity in previous.identities:
        matches.add(previous.service)
    if len(matches) > 1:
        return Reason.AMBIGUOUS
    if not matches:
        return Reason.AMBIGUOUS if is_ambiguous else Reason.UNCONFIRMED
    (service,) = matches
    if is_ambiguous and not _has_listed_pod(controller_backend, service, cache):
        return Reason.AMBIGUOUS if controller_backend.peers else Reason.UNPROVEN
    earlier = previous.identities if previous and previous.service == service else ()
    known = dict.fromkeys((identity, candidates.pop(service, ""), *earlier))
    own = [each for each in known if each and each not in candidates.values()]
    return Binding(service, tuple(own[:_MAX_IDENTITIES]))
