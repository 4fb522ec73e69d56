"""Which Service a backend stands for.

Names collide: a/b-c and a-b/c both give a-b-c-80. So a Service counts only when the spec that the
controller sent confirms it. The binding then follows that namespace and name, even through a
deletion, for as long as the controller sends an identity that this Service has had.
"""

from typing import NamedTuple

from endpointsync.model import peers
from endpointsync.model.cache import Cache
from endpointsync.model.catalog import Definition
from endpointsync.model.objects import HEADLESS
from endpointsync.model.reasons import Reason

_MAX_IDENTITIES = 6


class Binding(NamedTuple):
    """The Service that a backend is confirmed to stand for."""

    service: str
    # The confirmed identity, the Service's present one, then earlier ones. A worker may hold any of
    # them: the controller can be late, and an old worker takes no more posts.
    identities: tuple[str, ...]


def _has_listed_pod(definition: Definition, service: str, cache: Cache) -> bool:
    listed = set(map(peers.address_of, definition.peers.split()))
    return any(e.address in listed for each in cache.slices(service) for e in each.endpoints)


def may_have_had_twin(identity: str, stem: str, unseen: bool, cache: Cache) -> bool:
    """Whether the controller could mean a headless Service that no longer has this identity.

    `unseen` says that one could have gone before we started to watch.
    """
    if not identity.startswith(HEADLESS) or stem.count("-") < 3:  # then the name has one reading
        return False
    return unseen or any(
        theirs == identity and stem.startswith(key.replace("/", "-") + "-")
        for key, theirs in cache.former_headless
    )


def bind(
    definition: Definition, stem: str, previous: Binding | None, in_doubt: bool, cache: Cache
) -> Binding | Reason:
    """`stem` is the backend's name as "<namespace>-<service>-<port>".

    `in_doubt` says that the identity has fitted two Services, or may have. The controller may still
    mean the one that has gone, so the other counts only once the controller lists one of its pods.
    """
    if definition.reason:
        return definition.reason
    identity = definition.identity
    candidates = {each.key: each.identity for each in cache.candidates(stem)}
    matches = {key for key, theirs in candidates.items() if theirs == identity}
    if previous and identity in previous.identities:
        matches.add(previous.service)
    if len(matches) > 1:
        return Reason.AMBIGUOUS
    if not matches:
        return Reason.AMBIGUOUS if in_doubt else Reason.UNCONFIRMED
    (service,) = matches
    if in_doubt and not _has_listed_pod(definition, service, cache):
        return Reason.AMBIGUOUS if definition.peers else Reason.UNPROVEN
    earlier = previous.identities if previous and previous.service == service else ()
    known = dict.fromkeys((identity, candidates.pop(service, ""), *earlier))
    own = [each for each in known if each and each not in candidates.values()]
    return Binding(service, tuple(own[:_MAX_IDENTITIES]))
