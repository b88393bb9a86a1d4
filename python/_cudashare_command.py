"""Starts the `cudashare` command, and keeps torch out of the subcommands that do not need it."""

import sys


def main() -> int:
    if sys.argv[1:2] != ["doctor"]:
        sys.modules["torch"] = None  # type: ignore[assignment]
    from cudashare.__main__ import main as run

    return run()
