"""Which endpointsync this is."""

import functools
import importlib.metadata


@functools.cache
def full() -> str:
    return importlib.metadata.version("endpointsync")
