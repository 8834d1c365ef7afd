"""The `paramesh` command."""

import signal
import sys

from paramesh import _native


def main() -> int:
    """Runs the command line, and returns its exit code."""
    # Python's own handler only sets a flag, which nothing would look at until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(["paramesh", *sys.argv[1:]], [sys.executable, "-m", "paramesh"])


if __name__ == "__main__":
    sys.exit(main())
