"""Sends camera frames over a zmq request and reply loop. Only a token goes through zmq.

    python examples/camera_zmq.py detector ipc:///tmp/frames
    python examples/camera_zmq.py camera ipc:///tmp/frames

The two may run in separate containers that have CUDASHARE_DIR in common.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time

import torch
import zmq

import cudashare

SHAPE = (1, 1920, 1200, 3)


def camera(socket: zmq.Socket[bytes], frames: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Memory from `empty` opens even between containers whose processes have the same pid.
    frame = cudashare.empty(SHAPE, dtype=torch.float32, device=device)
    delays, memory = [], set()
    for number in range(frames):
        frame[0, 0, 0].copy_(torch.full([3], float(number)))  # A real camera fills it all.
        sent = time.monotonic()
        token = cudashare.share(frame)
        socket.send_string(token)
        held, seen = map(float, socket.recv_string().split())
        if seen != number:
            sys.exit(f"frame {number} arrived as {seen}")
        delays.append(held - sent)
        # The same tensor carries the next frame, so the detector must be done with this one.
        cudashare.wait_released(token)
        memory.add(cudashare.stats()["segment_bytes"])
    socket.send_string("")
    socket.recv()
    print(f"{frames} frames on {device}, median {statistics.median(delays) * 1e6:.0f} µs one way")
    print(f"shared memory grew by {max(memory) - min(memory)} bytes")


def detector(socket: zmq.Socket[bytes]) -> None:
    while token := socket.recv_string():
        frame = cudashare.open(token)
        held = time.monotonic()
        seen = frame[0, 0, 0].tolist()[0]  # A real detector runs its model here.
        del frame
        socket.send_string(f"{held} {seen}")
    socket.send_string("")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("role", choices=["camera", "detector"])
    parser.add_argument("address", help="a zmq address, such as tcp://127.0.0.1:5555")
    parser.add_argument("--frames", type=int, default=300)
    options = parser.parse_args()
    with zmq.Context() as context:
        if options.role == "camera":
            with context.socket(zmq.REQ) as socket:
                socket.connect(options.address)
                camera(socket, options.frames)
        else:
            with context.socket(zmq.REP) as socket:
                socket.bind(options.address)
                detector(socket)


if __name__ == "__main__":
    main()
