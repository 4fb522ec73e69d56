"""A writer that a test steers by hand, in the sidecar's place."""


class Writer:
    def __init__(self, sidecar, app, name="1"):
        self.control, self.app, self.name = sidecar.control, app, name * 16

    def state(self):
        return self.control("state").json

    def claim(self, lease_ms=60000):
        state = self.state()
        self.message = {"instance": state["instance"], "epoch": state["epoch"] + 1}
        self.message["lease_ms"] = lease_ms
        assert (
            self.control(
                "claim", self.message | {"writer": self.name, "confirmed_post": state["posts"]}
            ).status
            == 200
        )
        return self

    @staticmethod
    def entry_for(app, listed):
        service, identities = f"{app.namespace}/{app.name}", [app.service["spec"]["clusterIP"]]
        return {"service": service, "identities": identities, "peers": listed}

    def entry(self, listed):
        return self.entry_for(self.app, listed)

    def draft(self, *pods):
        """It answers the last post."""
        state = self.state()
        base = state["generation"]
        listed = " ".join(f"{pod}:8080" for pod in pods)
        entries = {self.app.backend: self.entry(listed)} if pods else {}
        message = {"base": base, "generation": base + 1, "confirmed_post": state["posts"]}
        message["changes"] = "on\n"
        return self.message | message | {"entries": entries}

    def push(self, body, **headers):
        return self.control("push", body, **headers).status

    def stored(self):
        state = self.state()
        return state["epoch"], state["generation"], self.control("entries").body
