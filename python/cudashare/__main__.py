"""The `cudashare` command."""

import signal
import sys

from . import _core


def main() -> int:
    # The command runs in Rust and has nothing to unwind.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _core._main(sys.argv[1:], [sys.executable, "-m", "cudashare"])


if __name__ == "__main__":
    sys.exit(main())
