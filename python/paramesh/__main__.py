"""The entry point of the `paramesh` command, which is implemented in Rust."""

import signal
import sys

from paramesh import _native


def main() -> int:
    """Runs the command line, and returns its exit code."""
    # Python's handler for Ctrl-C only sets a flag, which the interpreter would not check until the Rust code returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(["paramesh", *sys.argv[1:]], [sys.executable, "-m", "paramesh"])


if __name__ == "__main__":
    sys.exit(main())
