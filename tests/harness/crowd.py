"""Many peers, forked from one process that has not used cudashare yet."""

import multiprocessing

from harness.kit import cudashare, filled, peek, send, settled

FORK = multiprocessing.get_context("fork")


def _peer(number, count, barrier, results):
    """Opens every peer's value, reads the first's channel, and takes a turn on one stream."""
    with cudashare.Writer(f"crowd/{number}") as writer:
        cudashare.publish(f"peer/{number}", filled(number))
        values = [cudashare.open(f"peer/{other}", timeout=60) for other in range(count)]
        assert [peek(value) for value in values] == [{other} for other in range(count)]
        with cudashare.Reader("crowd/0") as reader:
            barrier.wait()
            for seq in range(10):
                if number == 0:
                    send(writer, seq, timeout=60)
                assert peek(reader.recv(60).data) == {seq}
            send(writer, number, timeout=60)
            with cudashare.SharedStream("crowd", timeout=60):
                results.value += 1
            # The test looks at the crowd between these two.
            barrier.wait()
            barrier.wait()
    del values
    cudashare.unpublish(f"peer/{number}")
    assert settled(60), cudashare.stats()


class Crowd:
    def __init__(self, count):
        self.barrier, self.turns = FORK.Barrier(count + 1, timeout=60), FORK.RawValue("i")
        self.peers = [
            FORK.Process(target=_peer, args=(number, count, self.barrier, self.turns), daemon=True)
            for number in range(count)
        ]
        for peer in self.peers:
            peer.start()
        self.barrier.wait()
        self.barrier.wait()

    def leave(self):
        """Their exit statuses."""
        self.barrier.wait()
        return [peer.join(60) or peer.exitcode for peer in self.peers]
