"""The commands that run in the pod. cli.py parses the arguments and picks one."""


class CommandError(Exception):
    """A failure that is shown to the user as one line, with exit status 1."""
