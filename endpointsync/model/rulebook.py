"""The Ingresses and the ConfigMap as we last saw them, to tell what each change of them means."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass

from endpointsync.model.affected import Names, affected, server_names
from endpointsync.model.objects import Object
from endpointsync.model.rules import Ingress, IngressClass, Rule


@dataclass(frozen=True)
class ClassFlags:
    """Which Ingresses the controller takes, from its flags."""

    controller: str = "k8s.io/ingress-nginx"
    annotation: str = "nginx"
    by_name: bool = False  # it also takes the IngressClass that is named like the annotation
    without_class: bool = False


class Rulebook:
    """A rule's label is its kind and key, such as "ingress shop/web"."""

    def __init__(self, flags: ClassFlags | None, classes: Mapping[str, Object]) -> None:
        self.rules: dict[str, Rule] = {}  # by label
        self.backends = collections.Counter[str]()  # how many Ingresses name each
        self._flags = flags
        self._classes = classes
        self._named: dict[str, tuple[Ingress, ...]] = {}  # by server name

    def put(self, label: str, new: Rule | None) -> None:
        old = self.rules.pop(label, None)
        for name in server_names(old) if isinstance(old, Ingress) else ():
            if others := tuple(each for each in self._named.pop(name) if each is not old):
                self._named[name] = others
        for name in old.backends if isinstance(old, Ingress) else ():
            if others_count := self.backends.pop(name) - 1:
                self.backends[name] = others_count
        if new:
            self.rules[label] = new
        if isinstance(new, Ingress):
            self.backends.update(new.backends)
            for name in server_names(new):
                self._named[name] = (*self._named.get(name, ()), new)

    def digests(self, label: str, new: Rule | None) -> tuple[int, int]:
        """What the controller has, and would have to load if this became the rule. 0 is nothing."""
        old, new = self._counted(self.rules.get(label)), self._counted(new)
        return old.whole if old else 0, new.whole if new else 0

    def affected_by(self, label: str, new: Rule | None) -> Names:
        old = self.rules.get(label)

        def neighbours(name: str) -> list[Ingress]:
            return [e for e in self._named.get(name, ()) if e is not old and self._counted(e)]

        return affected(self._counted(old), self._counted(new), neighbours)

    def _counted(self, rule: Rule | None) -> Rule | None:
        """Unless we know that it is an Ingress of another class."""
        flags = self._flags
        if not (flags and isinstance(rule, Ingress) and rule.readable):
            return rule
        if rule.class_name is None:
            has_none = rule.class_annotation is None and flags.without_class
            return rule if has_none or rule.class_annotation == flags.annotation else None
        known = self._classes.get(f"/{rule.class_name}")
        if not (isinstance(known, IngressClass) and known.readable):
            return rule
        is_named = flags.by_name and rule.class_name == flags.annotation
        return rule if is_named or known.controller == flags.controller else None
