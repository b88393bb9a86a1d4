"""The `cudashare` command."""

import signal
import sys

from . import _core
from ._hub import with_local_path
from .errors import Error


def main() -> int:
    # The command runs in Rust and has nothing to unwind.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        arguments = with_local_path(sys.argv[1:])
    except Error as error:
        print(f"cudashare serve: {error} Nothing was published.", file=sys.stderr)
        return 1
    return _core._main(arguments, [sys.executable, "-m", "cudashare"])


if __name__ == "__main__":
    sys.exit(main())
