"""How a handle ends when nobody ends it: when it is collected, or when the interpreter exits."""

import os
import sys
import weakref
from collections.abc import Callable

from paramesh._errors import Error


def _uncaught() -> object:
    """The exception that has reached the top of the program, if any. At a prompt, that ends nothing."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


class Ending:
    """Calls `end(failed)` at most once, in the process that made it: at the latest when `owner` or the program ends.

    `end` must not refer to `owner`.
    """

    def __init__(self, owner: object, end: Callable[[bool], None]) -> None:
        self._pid, self._end, self._earlier = os.getpid(), end, id(_uncaught())
        self._finalizer = weakref.finalize(owner, self._unasked)

    @property
    def is_open(self) -> bool:
        """Whether it is yet to end, in this process."""
        return self._finalizer.alive and os.getpid() == self._pid

    def __call__(self, failed: bool) -> None:
        """Ends it now."""
        if os.getpid() == self._pid and self._finalizer.detach():
            self._end(failed)

    def _unasked(self) -> None:
        if os.getpid() == self._pid:
            try:
                self._end(_uncaught() is not None and id(_uncaught()) != self._earlier)
            except Error as error:
                # Nobody is there to catch it.
                print(f"paramesh: a handle that was left open did not end cleanly: {error}", file=sys.stderr)
