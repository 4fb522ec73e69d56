"""Runs kubectl for `endpointsync fleet`, which has no other way to reach the cluster. So any login
that works for the operator's kubectl works for `fleet` too."""

import subprocess
from dataclasses import dataclass

from endpointsync.commands import CommandError


@dataclass(frozen=True)
class Kubectl:
    kubeconfig: str | None
    context: str | None

    def run(self, words: list[str], seconds: float) -> subprocess.CompletedProcess[str]:
        """Runs kubectl with `words`, which start with its verb. Raises CommandError if kubectl
        cannot be started or takes longer than `seconds`. The caller must check the exit status."""
        flags = []
        if self.kubeconfig:
            flags += ["--kubeconfig", self.kubeconfig]
        if self.context:
            flags += ["--context", self.context]
        try:
            return subprocess.run(
                ["kubectl", words[0], *flags, *words[1:]],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            raise CommandError(f"did not answer within {seconds:g} s") from None
        except OSError as error:
            raise CommandError(f"kubectl cannot be run from the PATH: {error.strerror}") from error


def complaint(done: subprocess.CompletedProcess[str]) -> str:
    """Returns one line that says why a kubectl has failed.

    It prefers the errors of `endpointsync` in the pod. Otherwise it takes the last line, because
    warnings and usage come before the one that matters.
    """
    lines = done.stderr.strip().splitlines()
    said = [line for line in lines if not line.startswith("command terminated with exit code")]
    if not said:
        return f"ended with status {done.returncode} and no answer"
    ours = [line for line in said if line.startswith("endpointsync: ")]
    return "; ".join(line.removeprefix("endpointsync: ") for line in ours) or said[-1]
