"""A pod as the kubelet reports it."""


class Pod:
    """One pod at one moment."""

    def __init__(self, body):
        self.body = body
        self.name = body["metadata"]["name"]
        self.namespace = body["metadata"]["namespace"]
        self.version = body["metadata"]["resourceVersion"]
        self.leaving = "deletionTimestamp" in body["metadata"]
        status = body["status"]
        self.address = status.get("podIP")
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
        self.ready = conditions.get("Ready") == "True"
        self._statuses = [
            *status.get("initContainerStatuses", ()),
            *status.get("containerStatuses", ()),
        ]
        self.restarts = sum(each["restartCount"] for each in self._statuses)

    def __repr__(self):
        states = ", ".join(f"{each['name']} {self.state(each['name'])}" for each in self._statuses)
        words = ("ready" if self.ready else "unready") + (", leaving" if self.leaving else "")
        return f"<{self.name}: {words}, {self.restarts} restarts; {states}>"

    def status(self, container):
        return next((each for each in self._statuses if each["name"] == container), {})

    def container_id(self, container):
        return self.status(container).get("containerID", "").removeprefix("containerd://")

    def state(self, container):
        """`running`, `started` once its startup probe has passed, or the kubelet's reason."""
        status = self.status(container)
        for kind, details in status.get("state", {}).items():
            if kind == "running":
                return "started" if status["started"] else "running"
            return details.get("reason")
        return None

    def exit_code(self, container):
        return self.status(container).get("state", {}).get("terminated", {}).get("exitCode")

    def finished_at(self, container):
        return self.status(container)["state"]["terminated"]["finishedAt"]

    @property
    def images(self):
        """The image of each container, by its name."""
        spec = self.body["spec"]
        return {c["name"]: c["image"] for c in spec.get("initContainers", []) + spec["containers"]}
