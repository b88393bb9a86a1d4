"""`make test` runs under `tests/ordinary`, where the limits that root escapes must bite."""

import subprocess
import sys

from harness import machine

FLOOD = """
import errno, resource, socket
print(resource.getrlimit(resource.RLIMIT_NOFILE))
# Lower, since other tests of this user have descriptors of their own to send.
resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
ours, theirs = socket.socketpair()
try:
    for _ in range(32):
        socket.send_fds(ours, [b"."], [1])
except OSError as error:
    print(errno.errorcode[error.errno])
"""


def test_the_suite_s_user_has_a_limit_on_descriptors_in_flight():
    command = [machine.ROOT / "tests/ordinary", sys.executable, "-c", FLOOD]
    assert subprocess.check_output(command, text=True) == "(1024, 1024)\nETOOMANYREFS\n"
