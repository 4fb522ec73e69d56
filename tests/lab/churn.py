"""A cluster like our users': Ingresses change all the time, and each reload is slow."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.lab.apps import address

NAMESPACE = "reviews"
_STEP_SECONDS = 2
_MOST_STEPS = 7200
_ALIVE = 3  # review apps at a time


@contextlib.contextmanager
def slow_and_busy(lab, *ingresses, seed=0, seconds=(5, 40)):
    """Lets these controllers sync back to back. The nth sync takes each of them equally long.

    Review apps come and go meanwhile, each with a host and a pod of its own. So every sync has
    to test a new nginx.conf, and has other backends to post than the one before.
    """
    chance, stopped, apps = random.Random(seed), threading.Event(), []
    durations = [chance.uniform(*seconds) for _ in range(100)]

    def step(number):
        apps.append(lab.app(f"pr{number}", [address(62000 + number % 1000)], namespace=NAMESPACE))
        if len(apps) > _ALIVE:
            apps.pop(0).delete()

    def churn():
        for number in range(1, _MOST_STEPS):
            if stopped.wait(_STEP_SECONDS):
                break
            step(number)

    for ingress in ingresses:
        ingress.slow(*durations)
    step(0)
    for ingress in ingresses:
        ingress.free = True
    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        try:
            yield
        finally:
            stopped.set()
            for ingress in ingresses:
                ingress.slow(0)
    churning.result()
    for app in apps:
        app.delete()
