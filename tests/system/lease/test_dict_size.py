"""The default shared dict holds a cluster of 50,000 Services."""

import itertools
import random

from endpointsync.model.entry import Entry

SERVICES, PODS, PER_PUSH = 50_000, 8, 250
# As teams and Helm charts name things. A namespace and a Service have 43 characters on average.
TEAMS = ("search", "payments", "data-platform", "customer-portal")
STAGES = ("dev", "staging", "production")
NAMES = ("web", "checkout-api", "notification-service", "recommendations-grpc-gateway")
NAMES += ("kube-prometheus-stack-alertmanager",)
PORTS = ("80", "8080", "http")


def entries():
    """Each pod has its own birth, at a resource version of ten digits."""
    chance = random.Random(0)

    def address(network):
        return f"{network}.{chance.randrange(256)}.{chance.randrange(1, 255)}"

    for number in range(SERVICES):
        namespace = f"{chance.choice(TEAMS)}-{chance.choice(STAGES)}-{number // 100}"
        name = f"{chance.choice(NAMES)}-{number % 100}"
        peers = [f"{address('10.244')}:8080" for _ in range(PODS)]
        versions = [chance.randrange(10**9, 10**10) for _ in peers]
        births = [f"{each}.{chance.randrange(1, 0x10000):x}" for each in versions]
        service, identities = f"{namespace}/{name}", (address("172.20"),)
        entry = Entry(service, identities, " ".join(peers), births=" ".join(births))
        yield f"{namespace}-{name}-{chance.choice(PORTS)}", entry._asdict()


def test_fifty_thousand_services_of_eight_pods_fit_in_the_default_dict(sidecar, writer):
    left, no_room = entries(), []
    while batch := dict(itertools.islice(left, PER_PUSH)):
        reply = sidecar.control("push", writer.draft() | {"entries": batch})
        assert reply.status == 200, reply.text
        no_room += reply.json.get("no_room") or []
    state = writer.state()
    print(f"{(state['dict_bytes'] - state['dict_free_bytes']) / 2**20:.1f} MiB are in use")
    assert len(no_room) == 0
    assert len(sidecar.control("entries").body.splitlines()) == SERVICES + 1  # with the writer's
