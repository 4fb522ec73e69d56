"""Which endpointsync this is: the release and its commit, such as 0.4.0+g1a2b3c4."""

import functools
import importlib.metadata


@functools.cache
def full() -> str:
    return importlib.metadata.version("endpointsync")
