"""Runs the `cudashare` command as its console script does."""

import contextlib
import json
import subprocess
import sys

from . import machine

MAIN = [sys.executable, "-c", "import sys, _cudashare_command as c; sys.exit(c.main())"]


def run(backend, *arguments, **options):
    command = [*machine.prefix(backend), *MAIN, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def ls(backend="host"):
    done = run(backend, "ls", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def started(backend, *arguments, container=False, **options):
    command = [*machine.prefix(backend, container), *MAIN, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def serving(backend, *arguments, **options):
    """The server, once it has published. `line` is what it said then."""
    with started(backend, "serve", *arguments, **options) as server:
        server.line = server.stdout.readline()
        assert server.line.startswith("Serving"), server.line
        yield server


@contextlib.contextmanager
def keeping(backend, **options):
    """The keeper, once it is ready."""
    with started(backend, "keep", **options) as keeper:
        assert keeper.stdout.readline().startswith("Keeping")
        yield keeper
