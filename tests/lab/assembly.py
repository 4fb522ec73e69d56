"""A context of several parts."""

import abc
import contextlib


class Assembly(contextlib.ExitStack):
    """If a part fails to start, those that have started are ended again."""

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    @abc.abstractmethod
    def _start(self):
        """Starts the parts, and puts each on the stack."""
