"""What a token allows, and what each kind of bad one says."""

import signal

import pytest

from harness.machine import on_host


def _still_works(owner, reader):
    token = owner("cudashare.share(filled(5))")
    assert reader("peek(cudashare.open(token))", token=token) == {5}


def _refused_at_once(reader, token, kind, *phrases):
    # With no timeout, a call that waited for anything would never return.
    reader.refuses("cudashare.open(token, timeout=None)", kind, *phrases, token=token)
    if isinstance(token, str) and token.isascii():
        message = reader.error("torch.ops.cudashare.open(token, None)").message
        assert message.startswith(f"{kind}: ") and all(phrase in message for phrase in phrases)


def test_a_token_is_one_short_ascii_line(owner):
    token = owner("cudashare.share([filled(1) for _ in range(100)], ttl=0)")
    assert token.startswith("cudashare:") and len(token) <= 512
    assert token.isascii() and token.isprintable() and " " not in token


@pytest.mark.parametrize(
    ("ending", "phrase"),
    [
        ("cudashare.open(t)", "used up"),
        ("cudashare.revoke(t)", "revoked"),
        ("time.sleep(0.3)", "expired"),
    ],
)
def test_an_ended_token_says_how_it_ended(owner, reader, ending, phrase):
    ttl = 0.3 if phrase == "expired" else 300
    token = owner(f"t = cudashare.share(filled(1), ttl={ttl}); {ending}; t")
    _refused_at_once(reader, token, "NotFoundError", phrase)
    assert owner("cudashare.wait_released(t, timeout=10)")
    owner("for _ in range(2000): cudashare.open(cudashare.share(None))")
    _refused_at_once(reader, token, "NotFoundError", phrase)
    _still_works(owner, reader)


@on_host
def test_an_old_token_never_opens_a_later_value(owner, reader):
    token = owner("t = cudashare.share(0); cudashare.revoke(t); t")
    owner("for _ in range(20_000): cudashare.revoke(cudashare.share(None))")
    owner("later = [cudashare.share(1) for _ in range(2000)]")
    _refused_at_once(reader, token, "NotFoundError", "long ago")
    owner("for t in later: cudashare.revoke(t)")


@on_host
def test_a_damaged_token_is_refused_and_the_whole_one_still_opens(owner, reader):
    token = owner("cudashare.share(filled(1))")
    for length in range(len("cudashare:"), len(token)):
        _refused_at_once(reader, token[:length], "BadTokenError", "cut off")
    for at in range(len("cudashare:1:"), len(token)):
        changed = token[:at] + ("A" if token[at] != "A" else "B") + token[at + 1 :]
        _refused_at_once(reader, changed, "BadTokenError", "damaged")
    _refused_at_once(reader, token + token, "BadTokenError", "too long")
    _refused_at_once(reader, f"b'{token}'", "BadTokenError", "quotes")
    _refused_at_once(reader, token.replace(":1:", ":2:"), "ProtocolError", "version 2", "Upgrade")
    assert reader("peek(cudashare.open(token))", token=token) == {1}


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "empty"),
        ("x" * 100_000, "100000 bytes"),
        ("a\x1b[2Jb", "\\u{1b}"),
        ("a\0b", "\\0"),
        ("cudashare:hello", "no version"),
        (b"\x80\xff", "UTF-8"),
        ("\ud800", "UTF-8"),
        (None, "NoneType"),
    ],
    ids=lambda value: ascii(value)[:20],
)
@on_host
def test_random_text_is_refused(reader, text, phrase):
    _refused_at_once(reader, text, "BadTokenError", phrase)


@pytest.mark.parametrize("encoding", [None, "ascii", "utf-8-sig", "utf-16"])
@on_host
def test_a_token_opens_as_editors_and_shells_save_it(owner, reader, encoding):
    text = " " + owner("cudashare.share(7)") + "\r\n"
    saved = text.encode(encoding) if encoding else "\ufeff" + text
    assert reader("cudashare.open(saved)", saved=saved) == 7


def test_three_readers_outlive_one_another(owner, reader):
    token = owner("t = cudashare.share(filled(3), readers=3); t")
    reader("ys = [cudashare.open(token) for _ in range(2)]", token=token)
    assert not owner("cudashare.wait_opened(t, timeout=0)")
    reader("ys.append(cudashare.open(token)); del ys[0]")
    assert owner("cudashare.wait_opened(t, timeout=10)")
    reader.refuses("cudashare.open(token)", "NotFoundError", "used up")
    assert not owner("cudashare.wait_released(t, timeout=0.2)")
    owner("others = [filled(9) for _ in range(8)]")
    assert reader("[peek(y) for y in ys]") == [{3}, {3}]


@on_host
def test_racing_readers_get_exactly_the_opens_allowed(owner, borrow):
    token = owner("cudashare.share(1, readers=20_000)")
    readers = [borrow("owner", None), borrow("reader", None)]
    for reader in readers:
        reader.start(
            """
            from concurrent.futures import ThreadPoolExecutor

            def drain(_):
                opens = 0
                try:
                    while True:
                        opens += cudashare.open(token)
                except cudashare.NotFoundError:
                    return opens

            sum(ThreadPoolExecutor(3).map(drain, range(3)))
            """,
            token=token,
        )
    assert sum(reader.result() for reader in readers) == 20_000


def test_an_unlimited_token_opens_until_revoked_and_holders_keep_theirs(owner, reader):
    token = owner("t = cudashare.share(filled(4), readers=None, ttl=None); t")
    reader("ys = [cudashare.open(token) for _ in range(50)]", token=token)
    owner("cudashare.revoke(t); cudashare.revoke(t); others = [filled(9) for _ in range(8)]")
    reader.refuses("cudashare.open(token)", "NotFoundError", "revoked")
    assert reader("peek(ys[0])") == {4}


@on_host
def test_wait_opened_covers_every_counted_token(spawn, reader):
    owner = spawn(None)
    assert owner("cudashare.wait_opened(timeout=0)")
    tokens = owner("cudashare.share(0, readers=None); [cudashare.share(i) for i in range(2)]")
    for token in tokens:
        assert not owner("cudashare.wait_opened(timeout=0.05)")
        reader("cudashare.open(token)", token=token)
    assert owner("cudashare.wait_opened()")
    assert not owner("cudashare.wait_opened(cudashare.share(0, ttl=0.05))")


@pytest.mark.parametrize("call", ["revoke", "wait_opened", "wait_released"])
@on_host
def test_only_the_owner_may_revoke_or_wait(owner, reader, call):
    token = owner("cudashare.share(1)")
    reader.refuses(f"cudashare.{call}(token)", "BadTokenError", "another process", token=token)
    reader.refuses(f"cudashare.{call}('hello')", "BadTokenError", "not a token")
    assert reader("cudashare.open(token)") == 1


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        ("share(1, readers=0)", "readers"),
        ("share(1, readers=2**40)", "readers"),
        ("share(1, ttl=-1)", "ttl"),
        ("share(1, ttl=float('nan'))", "ttl"),
        ("share(1, stream='fast')", "stream"),
        ("share(1, stream=7)", "stream"),
        ("open('name', timeout=-1)", "timeout"),
        ("open('name', framework='tensorflow')", "framework"),
        ("empty([-1], dtype=torch.uint8, device='cpu')", "negative"),
        ("empty([2**40] * 2, dtype=torch.uint8, device='cpu')", "overflows"),
        ("empty(2**60, dtype=torch.uint8, device='cpu')", "more memory"),
        ("empty(1, dtype=torch.uint8, device='meta')", "device"),
    ],
)
@on_host
def test_a_bad_argument_is_named(owner, call, phrase):
    owner.refuses(f"cudashare.{call}", "InvalidArgumentError", phrase)


def test_a_warm_open_needs_nothing_from_the_owner(spawn, reader):
    owner = spawn(None)
    first, warm, cold = owner(
        "x = filled(6); [cudashare.share(v) for v in (x, x, filled(7, 4 * MIB))]"
    )
    reader("y = cudashare.open(token)", token=first)
    owner.stop()
    assert reader("peek(cudashare.open(token))", token=warm) == {6}
    reader.refuses("cudashare.open(token, timeout=0.1)", "TimeoutError", "not spent", token=cold)
    owner.signal(signal.SIGCONT)
    assert reader("peek(cudashare.open(token))") == {7}


@on_host
def test_errors_derive_from_the_matching_built_in_and_survive_pickle(owner):
    error = owner.error("cudashare.open('no such name', timeout=0)")
    assert error.kinds[:3] == ["NotFoundError", "Error", "LookupError"]
    assert owner("issubclass(cudashare.TimeoutError, TimeoutError)")
    assert (
        owner("import pickle; repr(pickle.loads(pickle.dumps(cudashare.CudaError('x'))))")
        == "CudaError('x')"
    )
