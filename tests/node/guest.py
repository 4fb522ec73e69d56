"""The qemu guest, and a shell in it."""

import io
import os
import socket
import subprocess

from tests.lab.process import Process
from tests.node import CACHE, CONTROL_ADDRESS, GUEST_ADDRESS, POD_RANGE, SERVICE_RANGE
from tests.smoke import PATIENCE

_SHELL_PORT = 2000  # see guest/init
_KERNEL_WORDS = (
    "root=/dev/vda rw init=/lab/init console=ttyS0 net.ifnames=0 panic=-1 mitigations=off quiet"
    # With the same addresses in each process, qemu translates a program's code only once.
    " norandmaps init_on_alloc=0 audit=0 apparmor=0"
    " tsc=reliable"  # or each look at the clock goes to an emulated device
    f" fsck.mode=skip address={GUEST_ADDRESS} gateway={CONTROL_ADDRESS}"
)


def connect_network():
    """Makes the link to the guest, and routes pods and Services over it."""
    assert os.environ.get("LAB_NODE_INSIDE"), "the node must run inside tests/node/enter"
    for command in (
        "tuntap add guest mode tap",
        f"address add {CONTROL_ADDRESS}/24 dev guest",
        "link set guest up",
        f"route add {POD_RANGE} via {GUEST_ADDRESS}",
        f"route add {SERVICE_RANGE} via {GUEST_ADDRESS}",
    ):
        subprocess.run(["ip", *command.split()], check=True)


class Guest:
    """What it writes to its disk is lost when it stops."""

    def __init__(self, directory):
        self.directory = directory
        self.process = None

    def start(self):
        files = CACHE / "guest"
        self.process = Process(
            [
                *("qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none"),
                # Not KVM: where it is nested, qemu may accept it and then never boot the kernel.
                *("-accel", "tcg,thread=multi", "-smp", "2", "-m", "3G", "-serial", "stdio"),
                *("-kernel", files / "vmlinuz", "-initrd", files / "initrd.img"),
                *("-append", _KERNEL_WORDS, "-device", "virtio-rng-pci"),
                *("-drive", f"file={files}/disk,format=raw,if=virtio,snapshot=on,cache=unsafe"),
                *("-netdev", "tap,id=lab,ifname=guest,script=no,downscript=no"),
                *("-device", "virtio-net-pci,netdev=lab,romfile="),
            ],
            self.directory / "console.log",
            {"TMPDIR": str(self.directory)},  # for the disk's changes
        )

    def await_shell(self):
        self.process.wait_until(lambda: self.run("hostname") == "node", PATIENCE)

    def stop(self):
        if self.process:
            self.process.stop()

    def run(self, command, feed=None):
        """Runs one line of shell as root, with a binary file as its input. Returns its output."""
        assert "\n" not in command
        with socket.create_connection((GUEST_ADDRESS, _SHELL_PORT), PATIENCE) as connection:
            connection.sendall(command.encode() + b"\n")
            if feed:
                connection.sendfile(feed)
            connection.shutdown(socket.SHUT_WR)
            answer = connection.makefile(errors="replace").read()
        output, _, status = answer.rpartition("\n")
        assert status == "0", f"in the guest, `{command}` exited {status}:\n{output}"
        return output.strip()

    def write(self, name, text):
        self.run(f"mkdir -p $(dirname {name}) && cat >{name}", io.BytesIO(text.encode()))

    def spawn(self, program, *arguments):
        """Starts a program that runs until the guest stops. It logs to /var/log/PROGRAM.log."""
        words = " ".join([program, *arguments])
        self.run(f"setsid -f {words} </dev/null >/var/log/{program}.log 2>&1")
