"""Processes with their own pid, mount, IPC and network namespaces, and one directory in common."""

import os
import stat

import pytest

from harness.machine import on_cuda, on_host, on_sim

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def private_shm(then="true"):
    """Gives the container a /dev/shm of Docker's size."""
    return ["sh", "-c", f'mount -t tmpfs -o size=64m shm /dev/shm && {then} && exec "$@"', "sh"]


@pytest.fixture
def contain(spawn):
    def start(version="default", wrapper=None, **options):
        process = spawn(version, container=True, wrapper=wrapper or private_shm(), **options)
        process.start("assert os.getpid() == 1", unanswered=True)
        return process

    return start


@on_cuda
def test_between_equal_pids_all_but_the_default_allocator_is_in_place(contain, gate):
    plain, expandable, reader = contain(), contain(env=EXPANDABLE), contain()
    plain("with cudashare.pool(): pooled = filled(1)")
    reader("filled(0)")
    for owner, value, options in [
        (plain, "ours()", ""),
        (plain, "pooled", ""),
        (plain, "filled(1)", "copy=True"),
        (expandable, "filled(1, 30 * MIB)", ""),
    ]:
        token = owner(f"x = {value}; hold(); cudashare.share(fill(x, 2), {options})")
        assert gate.peek(reader, "y := cudashare.open(token)", token=token) == {2}
        reader("peek(fill(y, 3))")
        assert owner("peek(x)") == {2 if options else 3}

    reader("r = cudashare.Reader('cam/*'); s = cudashare.SharedStream('work')")
    plain("w = cudashare.Writer('cam/0'); w.wait_for_readers(timeout=10); x = filled(1)")
    plain("hold(); w.send(fill(x, 4)); send(w, 5, held=2)")
    assert gate.peek(reader, "r.recv().data") == {4}
    assert gate.peek(reader, "y := r.recv().data") == {5}
    plain("x = cudashare.open(token)", token=reader("cudashare.share(y)"))
    plain("with cudashare.SharedStream('work'): hold(); fill(x, 6)")
    assert gate.blocks(reader, "with s: found = peek(y)\nfound") == {6}

    token = plain("t = cudashare.share(filled(1), copy=False); t")
    phrases = "default allocator", "both are pid 1", "copy=True", "Writer", "--pid=host"
    reader.refuses("cudashare.open(token)", "NotShareableError", *phrases, token=token)
    assert not plain("cudashare.wait_opened(t, timeout=0)")


def test_between_different_pids_everything_works_and_a_death_is_noticed(contain, owner):
    reader = contain(None)
    token = owner("x = filled(1); t = cudashare.share(x); t")
    reader(
        "y = cudashare.open(token); peek(fill(y, 2)); cudashare.publish('inside', y)", token=token
    )
    assert owner("peek(x), cudashare.open('inside').data_ptr() == x.data_ptr()") == ({2}, True)
    reader.kill()
    assert owner("cudashare.wait_released(t, timeout=3)")


@on_host
def test_containers_with_no_directory_in_common_are_told_the_flags(contain):
    owner, reader = (contain(None, env={"CUDASHARE_DIR": ""}) for _ in range(2))
    phrases = f"/dev/shm/cudashare-{os.geteuid()}", "--ipc=host"
    token = owner("cudashare.publish('apart', 1); cudashare.share(1)")
    reader.refuses(
        "cudashare.open(token)", "NotFoundError", *phrases, "does not share", token=token
    )
    reader.refuses("cudashare.open('apart', timeout=0)", "NotFoundError", *phrases)


@on_host
def test_the_directory_may_be_mounted_at_another_path(contain, borrow):
    token = borrow("owner", None)("cudashare.share(5)")
    wrapper = private_shm(f"mount --bind {os.environ['CUDASHARE_DIR']} /mnt")
    assert contain(None, wrapper, env={"CUDASHARE_DIR": "/mnt"})("cudashare.open(t)", t=token) == 5


def test_a_full_dev_shm_does_not_limit_the_size_of_a_value(contain):
    wrapper = private_shm("fallocate -l 64m /dev/shm/full")
    process = contain(None, wrapper, env={"CUDASHARE_DIR": ""})
    assert process("os.statvfs('/dev/shm').f_bavail") == 0
    process("cudashare.publish('big', [numpy.full(200 * MIB, 7, 'uint8'), filled(8, 100 * MIB)])")
    assert process("a, b = cudashare.open('big'); numpy.from_dlpack(a).min(), peek(b)") == (7, {8})
    assert process("w = cudashare.Writer('big'); w.send(b); drain(cudashare.Reader('b*'))") == [
        (0, 0, 8)
    ]
    process.refuses("cudashare.SharedStream('big')", "ResourceError", "Make room")


@on_host
def test_a_dev_shm_with_no_room_for_a_socket_is_a_clear_error(contain):
    wrapper = private_shm("mount -o remount,nr_inodes=2 /dev/shm")
    process = contain(None, wrapper, env={"CUDASHARE_DIR": ""})
    process.refuses("cudashare.share(1)", "ResourceError", "/dev/shm/cudashare-", "Make room")


def _as_user(process, uid):
    process(f"os.setgroups([4242]); os.setgid({uid}); os.setuid({uid})")
    return process


def _directory(name, mode):
    path = os.path.join(os.path.dirname(os.environ["CUDASHARE_DIR"]), name)
    os.makedirs(path, exist_ok=True)
    os.chown(path, -1, 4242)
    os.chmod(path, mode)
    return {"CUDASHARE_DIR": path}


@pytest.mark.root
def test_different_users_share_in_a_directory_that_permits_it(contain):
    env = _directory("team", 0o2770)
    first, second = (_as_user(contain(None, env=env), uid) for uid in (1001, 1002))
    first("os.umask(0o077); x = filled(1); cudashare.publish('team', x)")
    second("peek(fill(cudashare.open('team'), 2))")
    assert first("peek(x)") == {2}
    first("r = cudashare.Reader('*'); s = cudashare.SharedStream('team')")
    second("w = cudashare.Writer('team')\nwith cudashare.SharedStream('team'): send(w, 3)")
    assert first("peek(r.recv(10).data)") == {3}
    first.kill()
    second(
        "def take():\n try: return cudashare.publish('team', 1)\n"
        " except cudashare.NameTakenError: pass"
    )
    assert second("eventually(take)")


@on_host
@pytest.mark.root
def test_a_user_whom_the_directory_does_not_permit_is_refused(spawn):
    env = _directory("private", 0o700)
    token = spawn(None, env=env)("cudashare.publish('secret', 1); cudashare.share(1)")
    stranger = _as_user(spawn(None, env=env), 1001)
    for call in "open(token)", "open('secret', timeout=None)", "share(1)":
        stranger.refuses(
            f"cudashare.{call}",
            "ResourceError",
            "Permission denied",
            env["CUDASHARE_DIR"],
            token=token,
        )


@pytest.mark.parametrize(
    "squat",
    [
        pytest.param("mkdir -m 700 $d && chown 1001 $d", marks=pytest.mark.root),
        "mkdir -m 777 $d",
        "ln -s /tmp $d",
    ],
)
@on_host
def test_a_default_directory_that_someone_else_prepared_is_refused(contain, squat):
    wrapper = private_shm(f"d=/dev/shm/cudashare-$(id -u) && {squat}")
    process = contain(None, wrapper, env={"CUDASHARE_DIR": ""})
    process.refuses("cudashare.share(1)", "ResourceError", "private directory", "CUDASHARE_DIR")


@on_host
def test_a_directory_of_ours_is_private(owner):
    owner("cudashare.share(1, ttl=0)")
    assert stat.S_IMODE(os.stat(os.environ["CUDASHARE_DIR"]).st_mode) == 0o700


@pytest.mark.parametrize("value", ["filled(1)", "fill(ours(), 1)"])
@on_sim
def test_a_tensor_lands_on_the_right_ordinal(owner, contain, value):
    reader = contain(env={"CUDA_VISIBLE_DEVICES": "1,0"})
    token = owner(f"cudashare.share({value})")
    assert reader("y = cudashare.open(token); y.device.index, read(y)[0]", token=token) == (1, 1)


@on_cuda
def test_a_gpu_that_the_reader_cannot_see_is_named(owner, spawn, backend):
    uuids, token = owner("driver.uuids(), cudashare.share(filled(1))")
    blind = spawn(None, env={"CUDA_VISIBLE_DEVICES": ",".join(uuids[1:])})
    seen = uuids[1:] or ["It sees none"]
    blind.refuses(
        "cudashare.open(t, copy=False)",
        "CudaError",
        uuids[0],
        *seen,
        "CUDA_VISIBLE_DEVICES",
        t=token,
    )
    assert blind("cudashare.info(cudashare.open(t)).reason") == "invisible GPU"
