"""Seeded Services, slices and Ingresses that reach every branch of the controller's choice."""

import itertools
import random

from tests.lab.apps import address, ingress_body, service_backend, slice_body

NAMESPACES = ("a", "a-b", "shop", "team-blue")
_CONDITIONS = [
    *[{"ready": True}] * 6,
    *({}, None, {"ready": False}, {"serving": False}, {"ready": True, "terminating": True}),
    {"ready": False, "serving": True, "terminating": True},
]
_ZONES = ("zone-a", "zone-b", "zone-c")  # the controller's node is in the first


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.objects, self.streams = [], {"tcp": {}, "udp": {}}
        self._pods, self._ingresses = itertools.count(), itertools.count()

    def chance(self, share):
        return self.random.random() < share

    def generate(self, count):
        for number in range(0, count, 2):
            if self.chance(0.12):  # a pair whose backends have the same names
                spec = self.spec()
                twin = spec if self.chance(0.7) else self.spec()
                self.add("a", f"b-s{number}", spec)
                self.add("a-b", f"s{number}", twin)
            else:
                for each in (number, number + 1):
                    name = f"s{each}-".ljust(self.random.choice((56, 57, 58, 63)), "x")
                    name = name if self.chance(0.1) else f"s{each}"
                    self.add(self.random.choice(NAMESPACES), name, self.spec())
        return self

    def spec(self):
        pick, count = self.random.choice, self.random.choice((1, 1, 2, 3))
        names = self.random.sample(("http", "web", "admin-ui", "dns"), count)
        ports = [
            {
                "name": "" if count == 1 and self.chance(0.4) else name,
                "port": number,
                "targetPort": pick((number, 8080, 9090, "http", "main")),
                "protocol": "UDP" if self.chance(0.12) else "TCP",
            }
            for name, number in zip(
                names, self.random.sample((80, 443, 8080, 9090), count), strict=True
            )
        ]
        if self.chance(0.04):
            return {"type": "ExternalName", "externalName": "198-18-0-13.lab.test", "ports": ports}
        spec = {"ports": ports}
        for share, extra in (
            (0.2, {"clusterIP": "None"}),
            (0.6, {"selector": {"app": pick("xy"), "tier": "web"}}),
            (0.15, {"ipFamilyPolicy": "PreferDualStack"}),
            (0.2, {"trafficDistribution": "PreferClose"}),
        ):
            spec |= extra if self.chance(share) else {}
        return spec

    def add(self, namespace, name, spec):
        mode = self.random.choice(("Auto", "auto", "Disabled"))
        notes = {"service.kubernetes.io/topology-mode": mode} if self.chance(0.3) else {}
        metadata = {"namespace": namespace, "name": name, "annotations": notes}
        self.objects.append({"kind": "Service", "metadata": metadata, "spec": spec})
        shared = [self.endpoint(False, False)]
        for part in range(self.random.choice((0, 1, 1, 1, 2, 2, 3))):
            prefix = self.random.choice((name, name, name, name[:57], name[:56], f"hand-{name}"))
            is_v6, hinted = self.chance(0.15), self.chance(0.45)
            pods = [self.endpoint(is_v6, hinted) for _ in range(self.random.randrange(5))]
            pods += shared if not is_v6 and self.chance(0.1) else []
            ports = self.slice_ports(spec["ports"])
            self.objects.append(slice_body(namespace, name, f"{prefix}-{part}", pods, ports))
        for _ in range(self.random.choice((1, 1, 2))):
            self.expose(namespace, name, self.random.choice(spec["ports"]))

    def endpoint(self, is_v6, hinted):
        numbers = [next(self._pods) for _ in range(2 if self.chance(0.05) else 1)]
        pod = {
            "addresses": [f"fd00:18::{n % 65535 + 1:x}" if is_v6 else address(n) for n in numbers]
        }
        if (conditions := self.random.choice(_CONDITIONS)) is not None:
            pod["conditions"] = conditions
        if hinted and self.chance(0.95):
            zones = self.random.sample(_ZONES, self.random.choice((1, 1, 2)))
            pod["hints"] = {"forZones": [{"name": zone} for zone in zones]}
        return pod

    def slice_ports(self, ports):
        if self.chance(0.08):
            return self.random.choice((None, []))
        offered = [
            {
                "name": port["name"],
                "protocol": port["protocol"],
                "port": self.random.choice((8080, 8080, 9090, 3000)),
            }
            for port in ports
            if self.chance(0.9)
        ]
        return offered + [{"name": "extra", "port": 7000}] * self.chance(0.1)

    def expose(self, namespace, name, port):
        number = next(self._ingresses)
        wanted = self.random.choice(
            (port["port"], port["name"] or port["port"], port["targetPort"])
        )
        wanted = 1234 if self.chance(0.02) else wanted
        if self.chance(0.08):
            table = self.streams[port["protocol"].lower()]
            table[20000 + number] = f"{namespace}/{name}:{wanted}"
        notes = {"service-upstream": "true"} if self.chance(0.05) else {}
        notes |= {"default-backend": name} if self.chance(0.02) else {}
        host = f"h{number}.test"
        if self.chance(0.08):
            primary = ingress_body(namespace, f"p{number}", host, f"absent{number}", 80)
            self.objects.append(primary)
            notes |= {"canary": "true", "canary-weight": 20}
        body = ingress_body(namespace, f"i{number}", host, name, wanted, notes)
        if "canary" not in notes and self.chance(0.03):
            body["spec"]["defaultBackend"] = service_backend(name, wanted)
        self.objects.append(body)
