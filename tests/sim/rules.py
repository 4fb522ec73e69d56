"""The Ingresses, the ConfigMap and the Secrets as operators edit them, and every state of those."""

import itertools
import time
from typing import NamedTuple

from tests.sim.routing import SECRET, TOTAL_WEIGHT, Ingress, Request, Routing, Rule

NAMESPACE, CONFIGMAP, TCP_CONFIGMAP = "ingress", "controller", "tcp"
BYSTANDER = Request("still.test", "/")
_SERVICES = {"shop": ("web", "cart"), "bank": ("web",)}
_OWN_HOSTS = {("shop", "web"): "a.test", ("shop", "cart"): "b.test", ("bank", "web"): "c.test"}
_EXTRA, _CANARY, _BROKEN = ("shop", "extra"), ("shop", "next"), ("bank", "broken")
# Hosts that take requests from each other, and the names that clients ask for.
_HOSTS_AND_NAMES = (
    (("*.a.test", "*.a.test", "x.a.test", "a.test"), ("x.a.test", "a.test", "www.a.test")),
    (("", "", "a.test", "b.test"), ("a.test", "b.test", "www.a.test")),
    (("a.test", "a.test", "b.test"), ("a.test", "b.test", "c.test")),
)
# Paths, and the targets that clients send for them.
_PATHS = {
    "/admin": ("/admin", "/admin/x", "/%61dmin", "//admin", "/x/../admin", "/ADMIN"),
    "/api": ("/api/v1", "/api/admin"),
    "/login": ("/login", "/login/x"),
}
_REGEX_PATHS = {"/api/v[0-9]": ("/api/v1", "/API/v2"), "/x(a)|/api/admin": ("/api/admin", "/xa")}
_MOST_REQUESTS, _MOST_RULES = 9, 3


class State(NamedTuple):
    """The rules that a controller would load if it were not behind."""

    version: int
    at: float
    cause: str  # the step that has led to it
    written: dict[tuple[str, str], Ingress]
    accepted: dict[tuple[str, str], Ingress]  # the last version of each that is not rejected
    routing: Routing
    denied: frozenset[int]  # the clients that the ConfigMap's allow list leaves out
    secrets: dict[str, frozenset[int]]  # those that each namespace's Secret refuses
    uses_gzip: bool

    def kept_out(self, request):
        """The clients that get no further than nginx with a request that has a route."""
        server, location = self.routing.route(request)
        refused = self.secrets.get(server.secret_namespace, frozenset())
        return self.denied | location.ingress.denied | refused


class Edit(NamedTuple):
    """What one step has written."""

    plural: str
    old: Ingress | None = None  # for a Secret, both are an Ingress that names it
    new: Ingress | None = None
    is_harmless: bool = False


class Rules:
    """`write(plural, body, deleted)` returns a resource version. `on_edit` is given each Edit."""

    def __init__(self, write, random, habits):
        self._write, self._random, self._habits = write, random, habits
        self.on_edit = lambda edit: None
        self.written, self._accepted, self._undo = {}, {}, None
        self._clients, self._creations = itertools.count(1), itertools.count(1)
        self._denied, self._uses_gzip = frozenset(), False
        self._secrets = {namespace: frozenset([next(self._clients)]) for namespace in _SERVICES}
        self._version, self._cause, self.states = 0, "the start", []
        self._draw_requests()
        self._write_configmap()
        self.write_tcp_configmap(0)
        for namespace in _SERVICES:
            self._write_secret(namespace)
        self._put(Ingress("shop", "still", (Rule(BYSTANDER.host, "/", "still"),)))
        for key in _OWN_HOSTS:
            self._put(self._new(key))
        if "canaries" in habits:
            self.set_weight()
        self.states = [self.states[-1]._replace(version=0)]

    def _draw_requests(self):
        random, paths = self._random, {}
        self._hosts, self._names = (), tuple(_OWN_HOSTS.values())
        if "routes" in self._habits:
            self._hosts, self._names = random.choice(_HOSTS_AND_NAMES)
            choices = _PATHS | (_REGEX_PATHS if "regex" in self._habits else {})
            paths = dict(random.sample(list(choices.items()), 2))
        self._paths = ("/", "/", *paths)
        targets = dict.fromkeys(("/", *(t for e in paths.values() for t in random.sample(e, 2))))
        every = list(itertools.product(self._names, targets))
        chosen = sorted(random.sample(every, min(len(every), _MOST_REQUESTS)))
        self.requests = [Request(*each, random.choice((25, 75))) for each in chosen] + [BYSTANDER]

    def _rule(self, key):
        if not self._hosts:
            return Rule(_OWN_HOSTS[key], "/", key[1])
        choose = self._random.choice
        return Rule(choose(self._hosts), choose(self._paths), choose(_SERVICES[key[0]]))

    def _new(self, key):
        denied = [next(self._clients)] if self._random.random() < 0.3 else []
        has_secret = "secrets" in self._habits and self._random.random() < 0.4
        return Ingress(*key, (self._rule(key),), frozenset(denied), has_secret)

    def _note_state(self):
        facts = dict(self.written), dict(self._accepted), Routing(self._accepted.values())
        facts += self._denied, dict(self._secrets), self._uses_gzip
        self.states.append(State(self._version, time.monotonic(), self._cause, *facts))

    def _put(self, new, key=None):
        """The controller keeps the last version of an Ingress that it has accepted."""
        key = key or new.key
        old = self.written.get(key)
        new = new and new._replace(created=old.created if old else next(self._creations))
        is_twinless = new and any(rule.host[:1] in ("", "*") for rule in new.rules)
        if new == old or (is_twinless and new.redirects_www):
            return None
        self._version = self._write("ingresses", (new or old).body(), deleted=not new)
        if new:
            self.written[key] = new
            self._accepted |= {} if new.is_rejected else {key: new}
        else:
            del self.written[key]
            self._accepted.pop(key, None)
        self._undo = old, key
        self._note_state()
        is_harmless = bool(old and new) and new._replace(timeout=old.timeout) == old
        self.on_edit(Edit("ingresses", old, new, is_harmless))
        return f"{'/'.join(key)} {_difference(old, new)}"

    def _edit(self, change, wanted=lambda _: True):
        """Edits one of the Ingresses that are `wanted`. `change` gives its new fields."""
        keys = (*_OWN_HOSTS, _EXTRA, _CANARY)
        found = [e for e in self.written.values() if e.key in keys and e.weight is None]
        if found := list(filter(wanted, found)):
            old = self._random.choice(found)
            return self._put(old._replace(**change(old)))
        return None

    def _edit_rules(self, change):
        def changed(ingress):
            rules = change(list(ingress.rules), self._rule(ingress.key))
            distinct = {(rule.host, rule.path): rule for rule in rules[:_MOST_RULES]}
            return {"rules": tuple(distinct.values()) or ingress.rules}

        return self._edit(changed, lambda each: each.key != _CANARY)

    def _write_configmap(self):
        allowed = (f"192.0.2.{n}/32" for n in range(256) if n not in self._denied)
        data = {"use-gzip": str(self._uses_gzip).lower()}
        data |= {"whitelist-source-range": ",".join(allowed)} if self._denied else {}
        metadata = {"namespace": NAMESPACE, "name": CONFIGMAP}
        self._version = self._write("configmaps", {"metadata": metadata, "data": data})

    def _edit_configmap(self, denied, uses_gzip):
        is_harmless = denied == self._denied
        self._denied, self._uses_gzip = denied, uses_gzip
        self._write_configmap()
        self._note_state()
        self.on_edit(Edit("configmaps", is_harmless=is_harmless))
        return f"denied={sorted(denied)} gzip={uses_gzip}"

    def _write_secret(self, namespace):
        metadata = {"namespace": namespace, "name": SECRET}
        self._version = self._write("secrets", {"metadata": metadata})

    def write_tcp_configmap(self, number):
        metadata = {"namespace": NAMESPACE, "name": TCP_CONFIGMAP}
        data = {str(9000 + number): "db/db:5432"}
        self._write("configmaps", {"metadata": metadata, "data": data})
        self.on_edit(Edit("configmaps", is_harmless="hidden-flags" not in self._habits))

    def forget_rejected(self, version):
        """A controller that starts has no earlier version of an Ingress that it rejects."""
        kept = {key: each for key, each in self.written.items() if not each.is_rejected}
        if kept != self._accepted:
            self._accepted, self._version, self._cause = kept, version, "restart_controller"
            self._note_state()

    def take(self, step):
        """Returns what the step has done, or a false value if it has done nothing."""
        self._cause = step.__name__
        return step(self)

    # The steps

    def guard(self):
        return self._edit(lambda each: {"denied": each.denied | {next(self._clients)}})

    def lift_guard(self):
        return self._edit(lambda _: {"denied": frozenset()}, lambda each: each.denied)

    def set_timeout(self):
        return self._edit(lambda each: {"timeout": each.timeout + 1})

    def create_ingress(self):
        keys = (*_OWN_HOSTS, *([_EXTRA] if self._hosts else []))
        missing = [key for key in keys if key not in self.written]
        return missing and self._put(self._new(self._random.choice(missing)))

    def delete_ingress(self):
        key = self._random.choice((*_OWN_HOSTS, _EXTRA, _CANARY))
        return self._put(None, key)

    def roll_back(self):
        return self._undo[1] != _BROKEN and self._put(*self._undo)

    def add_rule(self):
        return self._edit_rules(lambda rules, new: [*rules, new])

    def remove_rule(self):
        return self._edit_rules(lambda rules, _: self._random.sample(rules, len(rules) - 1))

    def replace_rule(self):
        return self._edit_rules(lambda rules, new: [*rules[1:], new])

    def set_regex(self):
        return self._edit(lambda _: {"use_regex": self._random.choice((None, False, True, True))})

    def set_rewrite(self):
        return self._edit(lambda each: {"rewrites": not each.rewrites})

    def set_alias(self):
        return self._edit(lambda _: {"alias": self._random.choice(("", *self._names))})

    def redirect_www(self):
        return self._edit(lambda each: {"redirects_www": not each.redirects_www})

    def set_weight(self):
        weight = self._random.choice((0, TOTAL_WEIGHT // 2, TOTAL_WEIGHT))
        if old := self.written.get(_CANARY):
            return self._put(Ingress(*_CANARY, old.rules, old.denied, weight=weight))
        primary = self.written.get(("shop", "web"))
        is_beside = primary and self._random.random() < 0.8
        rule = primary.rules[0] if is_beside else self._rule(("shop", "web"))
        rules, denied = (rule._replace(service="next"),), frozenset([next(self._clients)])
        return self._put(Ingress(*_CANARY, rules, denied, weight=weight))

    def end_canary(self):
        old = self.written.get(_CANARY)
        return old and self._put(old._replace(weight=None))

    def spoil(self):
        return self._edit(lambda _: {"is_rejected": True})

    def repair(self):
        return self._edit(lambda _: {"is_rejected": False}, lambda each: each.is_rejected)

    def break_snippet(self):
        rules = (Rule("broken.test", "/", "none"),)
        return self._put(Ingress(*_BROKEN, rules, breaks_nginx=True))

    def remove_snippet(self):
        return self._put(None, _BROKEN)

    def guard_globally(self):
        return self._edit_configmap(self._denied | {next(self._clients)}, self._uses_gzip)

    def lift_global_guard(self):
        return self._denied and self._edit_configmap(frozenset(), self._uses_gzip)

    def set_gzip(self):
        return self._edit_configmap(self._denied, not self._uses_gzip)

    def name_secret(self):
        return self._edit(lambda each: {"has_secret": not each.has_secret})

    def replace_secret(self):
        namespace = self._random.choice(list(_SERVICES))
        self._secrets[namespace] |= {next(self._clients)}
        self._write_secret(namespace)
        self._note_state()
        for each in (*self.written.values(), *self._accepted.values()):
            if each.has_secret and each.namespace == namespace:
                self.on_edit(Edit("secrets", each, each))
        return f"in {namespace}"


def _show(value):
    if isinstance(value, tuple):
        return " ".join(f"{host}{path}>{service}" for host, path, service in value)
    return sorted(value) if isinstance(value, frozenset) else value


def _difference(old, new):
    if not new:
        return "is deleted"
    old = old or Ingress(*new.key, (), created=new.created)
    pairs = zip(Ingress._fields, old, new, strict=True)
    return ", ".join(f"{name}={_show(now)}" for name, was, now in pairs if was != now)


def describe(ingress):
    return f"{'/'.join(ingress.key)} {_difference(None, ingress)}"


# The weight of each step, by the habit that brings it. Every seed has the first ones.
_STEPS = {
    "": {
        Rules.guard: 6,
        Rules.lift_guard: 1,
        Rules.set_timeout: 2,
        Rules.create_ingress: 3,
        Rules.delete_ingress: 1,
        Rules.roll_back: 3,
    },
    "routes": {Rules.add_rule: 4, Rules.remove_rule: 2, Rules.replace_rule: 2},
    "regex": {Rules.set_regex: 4, Rules.set_rewrite: 1},
    "aliases": {Rules.set_alias: 3, Rules.redirect_www: 2},
    "canaries": {Rules.set_weight: 5, Rules.end_canary: 1},
    "rejected": {Rules.spoil: 3, Rules.repair: 5},
    "snippet": {Rules.break_snippet: 2, Rules.remove_snippet: 2},
    "configmap": {Rules.guard_globally: 3, Rules.lift_global_guard: 1, Rules.set_gzip: 1},
    "secrets": {Rules.name_secret: 1, Rules.replace_secret: 3},
}


def steps(habits):
    chosen = (each for habit, each in _STEPS.items() if not habit or habit in habits)
    return {step: weight for each in chosen for step, weight in each.items()}
