"""Closes a job or a cluster exactly once: when asked, when the handle is collected, or when the interpreter exits."""

import os
import sys
import threading
import weakref
from collections.abc import Callable

from paramesh._errors import Error


def _uncaught_exception() -> object:
    """Returns the last uncaught exception, if any. At an interactive prompt none counts, since Python keeps running."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _hush_daemon_threads() -> None:
    """Keeps daemon threads from printing the errors that their calls get because the program's exit closes a handle."""
    previous = threading.excepthook
    threading.excepthook = lambda args: None if issubclass(args.exc_type, Error) else previous(args)


class Ending:
    """Calls `end(failed)` at most once: when called, or else when `owner` is collected or the program exits.

    A forked child never calls `end`. If nobody asked for the call, `failed` says whether an exception has gone uncaught
    since this object was created. `end` must not refer to `owner`, or `owner` could never be collected.
    """

    def __init__(self, owner: object, end: Callable[[bool], None]) -> None:
        self._pid, self._end, self._earlier_exception_id = os.getpid(), end, id(_uncaught_exception())
        self._finalizer = weakref.finalize(owner, self._end_implicitly)

    @property
    def is_open(self) -> bool:
        """Whether `end` has yet to be called. In a forked child this is always false."""
        return self._finalizer.alive and os.getpid() == self._pid

    def __call__(self, failed: bool) -> None:
        """Calls `end(failed)` now, unless it has already been called."""
        if os.getpid() == self._pid and self._finalizer.detach():
            self._end(failed)

    def _end_implicitly(self) -> None:
        if os.getpid() == self._pid:
            if not threading.main_thread().is_alive():
                _hush_daemon_threads()
            try:
                self._end(_uncaught_exception() is not None and id(_uncaught_exception()) != self._earlier_exception_id)
            except Error as error:
                # A finalizer has no caller that could catch the error.
                print(f"paramesh: a handle that was left open did not end cleanly: {error}", file=sys.stderr)
