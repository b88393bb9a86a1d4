"""Times 1 KB frames on the CPU between two spinning native processes, each on a core of its own.

It builds the programs in native/, and needs cargo, a C++ compiler and torch but no GPU. The
methods take turns in short rounds, so that they meet the same conditions.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch

import cudashare

HERE = Path(__file__).resolve().with_name("native")
ROUNDS, FRAMES, WARM_UP = 7, 50_000, 2_000
BARE = "bare shared-memory ping-pong"
TARGETS = {"cudashare, Rust to Rust": 1000, "cudashare, C++ to C++": 3000}
MEASURES = ["from commit until held", "half of a round trip"]


def build_rust(*flags: str) -> Path:
    subprocess.run(["cargo", "build", "--locked", "--release", *flags], cwd=HERE, check=True)
    return Path(os.environ.get("CARGO_TARGET_DIR", HERE / "target"), "release/latency")


def build_cpp(program: Path) -> Path:
    ours, theirs = Path(cudashare.__file__).parent, Path(torch.__file__).parent
    flags = ["-std=c++20", "-O2", "-Wall", "-Wextra", "-Werror"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    flags += [f"-I{ours}/include", f"-isystem{theirs}/include", f"-L{ours}", f"-L{theirs}/lib"]
    flags += [f"-Wl,-rpath,{ours}:{theirs}/lib", "-lcudashare", "-ltorch_cpu", "-lc10"]
    subprocess.run(["c++", HERE / "latency.cpp", "-o", program, *flags], check=True)
    return program


def play(
    command: list[str], name: str, cores: list[str], count: int, scratch: str
) -> list[list[str]]:
    """The lines that each side printed. Side 0 serves."""
    outputs = [Path(scratch, f"side-{side}") for side in (0, 1)]

    def start(side: int) -> subprocess.Popen[bytes]:
        words = ["taskset", "-c", cores[side], *command, name, str(side), str(count)]
        with outputs[side].open("w") as output:
            return subprocess.Popen(words, stdout=output, env={**os.environ, "TMPDIR": scratch})

    ends = start(0), start(1)
    try:
        if any(end.wait(120) for end in ends):
            raise SystemExit(f"{command} failed")
    finally:
        for end in ends:
            end.kill()
    return [output.read_text().splitlines() for output in outputs]


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the options that say what runs, and where."""
    usable = sorted(os.sched_getaffinity(0))
    parser.add_argument("--cores", default=f"{usable[0]},{usable[-1]}", help="two, such as 0,2")
    parser.add_argument("--rust", type=os.path.abspath, help="native/'s program, if it is built")
    arguments = parser.parse_args()
    arguments.cores = arguments.cores.split(",")
    if len(set(arguments.cores)) != 2:
        parser.error("the two spinning processes need two different cores")
    return arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the figures alone")
    arguments = parse(parser)
    with tempfile.TemporaryDirectory() as scratch:
        rust, cpp = str(arguments.rust or build_rust()), str(build_cpp(Path(scratch, "latency")))
        methods = {BARE: [rust, "bare"], "iceoryx2, Rust to Rust": [rust, "iceoryx2"]}
        methods.update(zip(TARGETS, [[rust, "cudashare"], [cpp]]))
        frames: dict[str, list[list[int]]] = {method: [] for method in methods}
        for turn in range(ROUNDS):
            for number, (method, command) in enumerate(methods.items()):
                name = f"latency-{os.getpid()}-{turn}-{number}"
                lines = play(command, name, arguments.cores, FRAMES + WARM_UP, scratch)[0]
                frames[method] += ([*map(int, line.split())] for line in lines[WARM_UP:])

    results = {
        method: {
            measure: [round(statistics.quantiles(times, n=100)[index]) for index in (49, 98)]
            for measure, times in zip(MEASURES, zip(*rows))
        }
        for method, rows in frames.items()
    }
    if arguments.json:
        print(json.dumps(results))
        return
    about = Path("/proc/cpuinfo").read_text().partition("model name")[2].split("\n")[0]
    print(f"{about.strip().lstrip(': ')}, torch {torch.__version__}")
    print(f"{'ns, as median (99th percentile)':32}", *(f"{m:>24}" for m in MEASURES), "  / bare")
    for method, figures in results.items():
        median, target = figures[MEASURES[0]][0], TARGETS.get(method)
        cells = (f"{middle} ({tail})".rjust(24) for middle, tail in figures.values())
        verdict = target and f"target {target}: {'met' if median <= target else 'MISSED'}"
        print(
            f"{method:32}", *cells, f"{median / results[BARE][MEASURES[0]][0]:8.1f}", verdict or ""
        )


if __name__ == "__main__":
    main()
