"""The three `docker` commands that the README uses, translated for a lab without an engine."""

import argparse
import shlex
import sys
from pathlib import Path

from tests.lab import ROOT
from tests.node.guest import Guest
from tests.node.images import Images


def install(programs, directory):
    """Puts a `docker` among the programs. It uses the images of the node in the directory."""
    command = shlex.join([sys.executable, "-P", "-m", __name__, str(directory)])
    script = programs / "docker"
    script.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(ROOT))} exec {command} "$@"\n')
    script.chmod(0o755)


def _parser():
    """It refuses each flag that it does not know, so a changed README cannot pass by accident."""
    parser = argparse.ArgumentParser(prog="docker", allow_abbrev=False)
    parser.add_argument("directory", type=Path)
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser("build")
    build.add_argument("-t", dest="image", required=True)
    build.add_argument("--build-arg", action="append", default=[])
    build.add_argument("context")
    commands.add_parser("push").add_argument("image")
    run = commands.add_parser("run")
    run.add_argument("--rm", action="store_true")
    run.add_argument("-i", dest="keep_input", action="store_true")
    run.add_argument("image")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser


def main():
    given = _parser().parse_args()
    images = Images(given.directory)
    if given.command == "build":
        images.build(given.image, given.context, given.build_arg)
    elif given.command == "push":
        images.push(given.image, Guest(given.directory))
    else:
        feed = sys.stdin.buffer.read() if given.keep_input else b""
        sys.exit(images.run(given.image, given.arguments, input=feed).returncode)


if __name__ == "__main__":
    main()
