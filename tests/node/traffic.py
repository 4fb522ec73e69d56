"""The ports of the ingress pods, and who answers on them."""

from tests.lab import UPSTREAM
from tests.smoke.traffic import ask

TCP_PORT = 9000
PORTS = (80, TCP_PORT) if UPSTREAM else (80,)  # Debian's nginx has no Lua for streams


def colours(pods):
    """The colours of the application pods that answer through these ingress pods, on each port."""
    answers = {ask(pod.address, port) for pod in pods for port in PORTS for _ in range(4)}
    return {answer.partition("-")[0] for answer in answers}
