"""Packet filters in the lab's own network, for pods that refuse connections or have gone silent."""

import fcntl
import re
from pathlib import Path

_FAMILIES = (("ip", "ipv4_addr"), ("ip6", "ipv6_addr"))
# A client has the address of the pod that it calls, so the reset must be let through.
_VERDICTS = {"refusing": "tcp flags & rst == 0 reject with tcp reset", "silent": "drop"}
_SYN = "tcp flags & (syn | ack) == syn"


def _nft(*commands):
    """The shell in `enter` has the privilege, and takes one line at a time."""
    with open("/run/nft-lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        Path("/run/nft-commands").write_text("; ".join(commands) + "\n")
        reply = Path("/run/nft-replies").read_text()
    assert reply.endswith("done\n"), reply
    return reply


def reset():
    commands = ["flush ruleset", "add table inet lab"]
    commands.append("add chain inet lab input { type filter hook input priority 0; }")
    for name, verdict in _VERDICTS.items():
        for family, kind in _FAMILIES:
            commands.append(f"add set inet lab {name}_{family} {{ type {kind}; }}")
            commands.append(f"add rule inet lab input {family} daddr @{name}_{family} {verdict}")
    _nft(*commands)


def _element(name, address):
    return f"element inet lab {name}_{'ip6' if ':' in address else 'ip'} {{ {address} }}"


def add(name, addresses):
    _nft(*(f"add {_element(name, each)}" for each in addresses))


def remove(addresses):
    elements = [_element(name, each) for name in _VERDICTS for each in addresses]
    _nft(*(f"{verb} {each}" for each in elements for verb in ("add", "delete")))


def lose_one_syn(address):
    """Returns a function that tells how many have been lost."""
    once = "limit rate 1/day burst 1 packets"
    _nft(
        "add counter inet lab lost",
        f"add rule inet lab input ip daddr {address} {_SYN} {once} counter name lost drop",
    )
    return lambda: int(re.search(r"packets (\d+)", _nft("list counter inet lab lost"))[1])


def count_connects(address):
    """Returns a function that tells how many SYNs have gone to this address since."""
    name = "to_" + address.replace(".", "_")
    _nft(
        f"add counter inet lab {name}",
        f"insert rule inet lab input ip daddr {address} {_SYN} counter name {name}",
    )
    return lambda: int(re.search(r"packets (\d+)", _nft(f"list counter inet lab {name}"))[1])


def drop_connects(address):
    """Its connections go on."""
    _nft(f"add rule inet lab input ip daddr {address} {_SYN} drop")
