"""What systemd's `RemoveIPC` and tmpfiles do to a directory that is in use."""

import contextlib
import os


def empty(directory, start=""):
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(directory):
            with contextlib.suppress(FileNotFoundError):
                if name.startswith(start):
                    os.unlink(os.path.join(directory, name))


def remove(directory):
    """It may stay, if a process puts something back in between."""
    empty(directory)
    with contextlib.suppress(OSError):
        os.rmdir(directory)
