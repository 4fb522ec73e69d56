"""What the process learns from its surroundings."""

import mmap

import pytest

from endpointsync.cluster import credentials
from endpointsync.runtime import memory


@pytest.mark.parametrize(
    ("server", "no_proxy", "direct"),
    [
        ("https://[fd00:19::1]:443", "fd00:19::/112", True),
        ("https://198.19.0.1", "198.18.0.0/16", False),
        ("https://198.19.0.1:443", "198.19.0.1:443", True),
        ("https://api.lab.test", ".LAB.test", True),
        ("https://api.otherlab.test", "lab.test", False),
        ("https://api.lab.test", "*", True),
    ],
)
def test_no_proxy_is_honoured(server, no_proxy, direct):
    proxy = credentials.proxy_for(server, {"https_proxy": "proxy.test:3128", "no_proxy": no_proxy})
    assert proxy == (None if direct else "http://proxy.test:3128")


def test_resident_memory_counts_pages_that_are_written():
    with mmap.mmap(-1, 64 << 20) as pages:
        before = memory.resident()
        for offset in range(0, len(pages), mmap.PAGESIZE):
            pages[offset] = 1
        assert memory.resident() - before > len(pages) / 2
