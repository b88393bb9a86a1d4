"""The files in examples/ and the README's code run as they stand."""

import re
import subprocess

import pytest

from harness import machine

EXAMPLES = machine.ROOT / "examples"


def _pair(*wanted):
    """Those two torch versions, or what this machine has in their place."""
    have = machine.interpreters()
    return [machine.python(v if v in have else machine.default_version()) for v in wanted]


@pytest.mark.parametrize("versions", [("2.5", "2.1"), ("2.1", "2.5")], ids="-".join)
@pytest.mark.parametrize("container", [False, True], ids=["one machine", "both pid 1"])
def test_an_image_goes_to_another_torch_version_and_back(backend, versions, container):
    first, second = _pair(*versions)
    other = ["--empty", *machine.CONTAINER, second] if container else [second]
    command = [*machine.prefix(backend, container), first, EXAMPLES / "two_versions.py", *other]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert ("host route" if backend == "host" else "On the GPU") in done.stdout
    assert "wrote: [1, 2, 3]" in done.stdout and "same memory: True" in done.stdout
    # Torch's own sharing warns here that the producer was terminated.
    assert re.fullmatch(r"torch \S+ opened \(1920, 1200, 3\)\n", done.stderr)


@pytest.mark.parametrize("container", [False, True], ids=["one machine", "both pid 1"])
def test_camera_frames_go_over_zmq_and_memory_does_not_grow(backend, container, tmp_path_factory):
    prefix = machine.prefix(backend, container)
    camera, detector = _pair("2.5", "2.1")
    if subprocess.run([camera, "-c", "import zmq"], capture_output=True).returncode:
        pytest.skip("pyzmq is not installed here")
    script, address = EXAMPLES / "camera_zmq.py", f"ipc://{tmp_path_factory.mktemp('zmq')}/frames"
    with subprocess.Popen([*prefix, detector, script, "detector", address]) as server:
        try:
            command = [*prefix, camera, script, "camera", address]
            output = subprocess.check_output(command, text=True, timeout=120)
            assert server.wait(30) == 0
        finally:
            server.kill()
    print(output)
    assert output.startswith(f"300 frames on {'cpu' if backend == 'host' else 'cuda'}")
    assert "grew by 0 bytes" in output


def test_the_first_example_of_the_readme_works(owner, reader):
    code = re.search(r"```python\n(.*?)```", (machine.ROOT / "README.md").read_text(), re.DOTALL)[1]
    sending, receiving = code.split("\n\n# In any other process")
    token = owner(f"x = filled(8)\n{sending}\ntoken")
    assert reader(f"# {receiving}\npeek(x)", token=token) == {8}
