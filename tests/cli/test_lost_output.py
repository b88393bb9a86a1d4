"""A command whose output is lost says so, unless that is because its reader has gone."""

import os
import struct
import subprocess

import pytest

from harness import command, machine

COMMANDS = ["ls", "ls --json", "ls --watch", "doctor", "doctor --json", "--version", "ls --help"]
COMMANDS += ["bench --help"]


def run(arguments, stdout):
    line = [*machine.prefix("host"), *command.MAIN, *arguments]
    done = subprocess.run(line, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=60)
    return done.returncode, done.stderr


@pytest.mark.parametrize("arguments", [*COMMANDS, "serve net {}"])
def test_a_full_disk_is_an_error(arguments, tmp_path):
    header = b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"\0")
    with open("/dev/full", "w") as full:
        status, said = run([word.format(path) for word in arguments.split()], full)
    assert status == 1 and said.count("standard output: No space left") == 1, said


@pytest.mark.parametrize("arguments", COMMANDS)
def test_a_closed_pipe_ends_it_quietly(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        assert run(arguments.split(), pipe) == (0, "")
