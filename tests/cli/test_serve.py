"""`cudashare serve`: what it loads, what it refuses, and how it ends."""

import json
import os
import pty
import signal
import struct
import subprocess
import termios

import pytest

from harness import command, machine
from harness.machine import on_host

INDEX = "model.safetensors.index.json"
# Each tensor's first and last byte.
ENDS = "{key: peek(x) for key, x in cudashare.open('net', timeout=0).items()}"


def stored(**rows):
    """A safetensors file of rows of bytes, each given as its value and its length."""
    header, data = {}, b""
    for key, (value, size) in rows.items():
        offsets = [len(data), len(data) + size]
        header[key] = {"dtype": "U8", "shape": [size], "data_offsets": offsets}
        data += bytes([value]) * size
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


GOOD = stored(a=(1, 100), b=(2, 300))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model-1-of-2.safetensors").write_bytes(stored(a=(1, 9), c=(9, 9)))
    (tmp_path / "model-2-of-2.safetensors").write_bytes(stored(b=(2, 9 << 20), c=(3, 5)))
    files = {key: f"model-{n}-of-2.safetensors" for key, n in {"a": 1, "b": 2, "c": 2}.items()}
    (tmp_path / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
    return tmp_path


@pytest.mark.parametrize("dtype", [None, "float16", "bf16", "torch.float32", "float64"])
def test_every_dtype_and_shape_arrives_as_torch_would_load_it(reader, backend, tmp_path, dtype):
    if reader.version != "2.11":
        pytest.skip("`make venvs` installs safetensors beside torch 2.11 alone")
    reader(
        """
        from safetensors.torch import save_file
        torch.manual_seed(1)
        wide = torch.randn(3, 1000, dtype=torch.float64) * 10.0 ** torch.randint(-9, 9, (1000,))
        floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
        others = [torch.int8, torch.int64, torch.bool, torch.float8_e4m3fn, torch.complex64]
        saved = {f"layer.{kind}": wide.to(kind).clone() for kind in floats + others}
        saved.update(scalar=torch.tensor(1.5), none=torch.ones(0, 3), long=torch.randn(2_200_001))
        save_file(saved, path, {"format": "pt"})
        to = getattr(torch, dtype.replace("bf16", "bfloat16").split(".")[-1]) if dtype else None
        saved = {key: x.to(to or x.dtype) if x.dtype in floats else x for key, x in saved.items()}
        def same(x, y):
            raw = [each.cpu().flatten().view(torch.uint8) for each in (x, y)]
            alike = (x.dtype, x.shape, x.device.type) == (y.dtype, y.shape, DEVICE)
            return alike and raw[0].equal(raw[1])
        """,
        path=str(tmp_path / "x.safetensors"),
        dtype=dtype,
    )
    with command.serving(backend, "net", tmp_path, *["--dtype", dtype] * bool(dtype)) as server:
        assert "12 tensors" in server.line
        reader("served = cudashare.open('net')")
        assert (
            reader("[key for key in {*saved, *served} if not same(served[key], saved[key])]") == []
        )


@pytest.mark.parametrize("path", [".", INDEX])
def test_shards_are_loaded_by_their_index(model, backend, folder, path):
    with command.serving(backend, "net", folder / path):
        assert model(ENDS) == {"a": {1}, "b": {2}, "c": {3}}
        assert not model("cudashare.open('net')['a'].readonly")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@on_host
def test_an_index_works_as_windows_saves_it(model, backend, folder, encoding):
    text = (folder / INDEX).read_text().replace('"model-', '".\\\\model-')
    (folder / INDEX).write_text(text, encoding=encoding, newline="\r\n")
    with command.serving(backend, "net", folder):
        assert model(ENDS) == {"a": {1}, "b": {2}, "c": {3}}


def test_workers_restart_and_outlive_a_killed_server_whose_name_is_then_free(
    spawn, backend, folder
):
    first, second = spawn(None), spawn(None)
    with command.serving(backend, "net", folder, "--readonly") as server:
        assert first("x = cudashare.open('net')['b']; x.readonly, peek(x)") == (True, {2})
        first.kill()
        second("x = cudashare.open('net')['b']")
        rival = command.run(backend, "serve", "net", folder)
        assert rival.returncode == 1 and '"net" is published by another live' in rival.stderr
        server.kill()
        server.wait()
        assert second("time.sleep(0.3); peek(x)") == {2}
    with command.serving(backend, "net", folder / "model-1-of-2.safetensors", "--device=cpu"):
        assert second("cudashare.open('net')['c'].device, peek(x)") == ("cpu", {2})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@on_host
def test_a_signal_ends_it_cleanly_and_a_terminal_gets_a_progress_bar(backend, folder, number):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    env = {**os.environ, "CUDASHARE_DIR": str(folder / "meet"), "TERM": "xterm"}
    with command.serving(backend, "net", folder, stderr=theirs, env=env) as server:
        server.send_signal(number)
        assert server.wait(10) == 0
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"of 9.44 MB" in terminal.read(4096)
    assert not list((folder / "meet").iterdir())


@on_host
def test_it_imports_no_torch(backend, folder):
    python = [machine.python(machine.default_version()), *command.MAIN[1:]]
    line = [*machine.prefix(backend), *python, "serve", "net", folder]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline().startswith(b"Serving")
            with open(f"/proc/{server.pid}/maps") as maps:
                assert "libtorch" not in maps.read()
        finally:
            server.kill()


def refusal(path, *options):
    done = command.run("host", "serve", "net", path, *options)
    assert done.returncode and not done.stdout and "panic" not in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (GOOD[:-1], f"is cut off: it has {len(GOOD) - 1} bytes, and needs at least {len(GOOD)}"),
        (GOOD[:20], "is cut off"),
        (GOOD[:3], "is cut off"),
        (b"", "it is empty"),
        (GOOD + b"xx", "2 bytes follow its last tensor"),
        (GOOD.replace(b"[100]", b"[101]"), "its header is damaged"),
        (GOOD.replace(b'"U8"', b'"\x1b8"'), "its header is damaged"),
        (stored(), "has no tensors"),
        (b"PK\3\4" + bytes(100), "torch.save"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>Not found</title>", "is not a safetensors file"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, phrase):
    (tmp_path / "bad\x1b.safetensors").write_bytes(content)
    message = refusal(tmp_path)
    assert phrase in message and "bad\\u{1b}.safetensors" in message and "\x1b" not in message
    assert message.endswith("Nothing was published.\n")


@pytest.mark.parametrize(
    ("file", "content", "phrases"),
    [
        ("model-2-of-2.safetensors", None, ['2-of-2.safetensors" cannot be read', INDEX]),
        ("model-2-of-2.safetensors", GOOD[:-9], ['2-of-2.safetensors" is cut off']),
        ("model-2-of-2.safetensors", GOOD, ['lists "c" in "model-2-of-2.safetensors"']),
        (INDEX, None, ["but no index"]),
        (INDEX, b'{"weight_map": {"a"', [INDEX, "it is cut off"]),
        (INDEX, b'{"model_type": "gpt2"}', [INDEX, "weight_map"]),
    ],
    ids=range(6),
)
@on_host
def test_one_bad_shard_publishes_nothing(model, folder, file, content, phrases):
    (folder / file).unlink() if content is None else (folder / file).write_bytes(content)
    message = refusal(folder)
    assert all(phrase in message for phrase in phrases), message
    model.refuses("cudashare.open('net', timeout=0)", "NotFoundError")


def test_bad_paths_and_options_are_clear_errors(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent")
    assert "has no .safetensors file" in refusal(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    for name in "a", "b":
        (tmp_path / f"{name}.safetensors").write_bytes(GOOD)
    assert 'several checkpoints: ["a.safetensors", "b.safetensors"]' in refusal(tmp_path)
    assert "float16, bfloat16" in refusal(tmp_path / "a.safetensors", "--dtype=int8")
    assert '"cuda:N"' in refusal(tmp_path / "a.safetensors", "--device=tpu")


def test_keep_loads_and_exits_and_a_follower_takes_the_next_checkpoint(model, backend, tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(GOOD)
    refused = command.run(backend, "serve", "net", path, "--keep")
    assert refused.returncode == 1 and "`cudashare keep`" in refused.stderr
    ends = "{key: peek(x) for key, x in f.value.items()}"
    with command.keeping(backend):
        assert command.run(backend, "serve", "net", path, "--keep").stdout.startswith("Kept")
        assert model(f"f = cudashare.follow('net', timeout=0); {ends}") == {"a": {1}, "b": {2}}
        path.write_bytes(stored(b=(4, 300), a=(3, 100)))
        (tmp_path / "config.json").write_text('{"é": 1}', "utf-16")
        assert command.run(backend, "serve", "net", tmp_path, "--keep").returncode == 0
        assert model(f"f.update(timeout=10), {ends}") == (True, {"a": {3}, "b": {4}})
        assert model("f.meta") == {"config.json": '{"é": 1}'}
