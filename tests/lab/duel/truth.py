"""What was so in one scenario, and when. The stage writes it, and nothing here asks a pod."""

import math
import time


class Spans:
    """The times in which something held."""

    def __init__(self, *spans):
        self.spans = [list(span) for span in spans]

    def set(self, holds):
        is_open = bool(self.spans) and self.spans[-1][1] == math.inf
        if holds and not is_open:
            self.spans.append([time.monotonic(), math.inf])
        elif is_open and not holds:
            self.spans[-1][1] = time.monotonic()

    def cover(self, start, end):
        return any(first <= start and end <= last for first, last in self.spans)

    def touch(self, start, end):
        return any(first <= end and start <= last for first, last in self.spans)

    def seconds_in(self, start, end):
        return sum(max(0, min(last, end) - max(first, start)) for first, last in self.spans)


class Pod:
    def __init__(self, name, address, label, born_at, only_port=None):
        self.name, self.address, self.label, self.born_at = name, address, label, born_at
        self.only_port = only_port  # if it shares its address with another
        self.ready = Spans()  # as Kubernetes was told
        self.working = Spans()  # it answered every request, on the Service's port
        self.private = Spans()  # the rules that were written kept our client from it
        self.too_soon = False  # it was ready before it worked
        self.terminating_at, self.exited = math.inf, False


class Truth:
    def __init__(self):
        self.pods = []
        self.plays = []  # when each began, and its name
        self.rule_changes = []  # of an Ingress, of a Service's ports, or of whether one exists
        self.public = Spans()  # the host had an Ingress that let our client in
        self.routed = {}  # for each label, when the Service in that Ingress selected it
        self.selected = {}  # likewise for any Service of the host. A deleted one keeps its pods.

    def pod_at(self, address, port, at):
        here = (p for p in self.pods if p.address == address and p.only_port in (None, port))
        return max((p for p in here if p.born_at <= at), key=lambda p: p.born_at, default=None)

    def play_at(self, at):
        return max((each for each in self.plays if each[0] <= at), default=self.plays[0])[1]

    def is_selected(self, pod, start, end):
        return self.selected.get(pod.label, Spans()).cover(start, end)

    def is_sound(self, pod, start, end):
        """Whether it was the host's, ready and working for all of that time."""
        routed = self.routed.get(pod.label, Spans())
        return all(each.cover(start, end) for each in (routed, pod.ready, pod.working))

    def has_trap(self, start, end):
        """Whether a pod was called ready in that time, and did not work for all of it."""
        return any(
            pod.ready.touch(start, end) and not pod.working.cover(max(start, pod.born_at), end)
            for pod in self.pods
            if self.selected.get(pod.label, Spans()).touch(start, end)
        )
