"""`make.py NUMBER` makes golden files with this release. Run it under the oldest torch."""

import io
import json
import os
import sys
from pathlib import Path
from typing import Optional
from zipfile import ZipFile

import numpy
import torch

import cudashare

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import rogue

ops = torch.ops.cudashare


class Everything(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        own = ops.empty([2], torch.float32, x.device).copy_(x)
        ops.publish("golden", own)
        results = [ops.open("golden"), ops.open(ops.share(x + 1))]
        results.append(ops.open_dict(ops.share_dict({"key": x + 2}))["key"])
        ops.unpublish("golden")
        ops.open_writer("golden", 8)
        ops.open_reader("golden", "queue")
        ops.send("golden", x + 3)
        ops.send_dict("golden", {"key": x + 4})
        ops.send("golden", x + 5)
        results.append(ops.recv("golden", 10.0))
        results.append(ops.recv_dict("golden", 10.0)[0]["key"])
        results.append(ops.recv_copy("golden", [2], torch.float32, x.device))
        ops.close("golden")
        return results

    @torch.jit.export
    def wrap(self, pointer: int, handle: Optional[torch.Tensor]) -> torch.Tensor:
        if handle is None:
            return ops.from_pointer(pointer, [2], torch.uint8)
        return ops.open_ipc_handle(handle, 0, [2], torch.uint8)


def peer():
    rows = numpy.arange(6, dtype="int16").reshape(2, 3)
    value = {"rows": rows.T, "rest": [None, True, -7, 1 << 70, 0.5, "é", b"\0"], (1, "k"): ()}
    token = cudashare.share(value, readers=None, ttl=None)
    writer = cudashare.Writer("golden", depth=2)
    writer.send(rows[1], meta={"gain": 2}, timestamp_ns=1234)
    reader = rogue.Reader(token)
    welcome, (table, *_) = reader.ask(rogue.varint(1, 0, 1))
    _, (segment,) = reader.ask(rogue.varint(2, 1) + rogue.sized(reader.owner) + rogue.varint(0, 0))
    _, joined, (ring,) = rogue.join("golden", [rogue.memfd(64), rogue.memfd(8)])
    pages = {
        "welcome": welcome[1:],
        "joined": joined[1:],
        "table": os.pread(table, 1024, 0),
        "segment": os.pread(segment, 1024, 0),
        "head": os.pread(ring, 8, 0),
        "cells": os.pread(ring, 32, rogue.CELLS_AT),
    }
    return {"token": token, **{name: data.hex() for name, data in pages.items()}}


if __name__ == "__main__":
    here, (number,) = Path(__file__).parent, sys.argv[1:]
    with open(here / f"peer-{number}.json", "x") as file:
        json.dump(peer(), file, indent=2)
    torch.jit.save(torch.jit.script(Everything()), saved := io.BytesIO())
    with ZipFile(saved) as whole, ZipFile(here / f"model-{number}.pt", "x") as kept:
        # The debug records hold this file's path.
        for name in (name for name in whole.namelist() if not name.endswith(".debug_pkl")):
            kept.writestr(name, whole.read(name))
