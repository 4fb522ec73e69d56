"""Running kubectl. It does all the talking, so whatever login works for it works for us."""

import subprocess
from dataclasses import dataclass

from endpointsync.commands import CommandError


@dataclass(frozen=True)
class Kubectl:
    kubeconfig: str | None
    context: str | None

    def run(self, words: list[str], seconds: float) -> subprocess.CompletedProcess[str]:
        """`words` start with kubectl's verb. Raises CommandError unless it ran to its end."""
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
    """Why it failed, in one line. Warnings and usage come before the line that matters."""
    lines = done.stderr.strip().splitlines()
    said = [line for line in lines if not line.startswith("command terminated with exit code")]
    if not said:
        return f"ended with status {done.returncode} and no answer"
    ours = [line for line in said if line.startswith("endpointsync: ")]
    return "; ".join(line.removeprefix("endpointsync: ") for line in ours) or said[-1]
