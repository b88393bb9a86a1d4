"""Two processes share in every way at once, while a third is restarted again and again.

SOAK_SECONDS sets for how long.
"""

import itertools
import os
import random
import time

import pytest

from harness.machine import on_host
from harness.process import RemoteError

SECONDS = float(os.environ.get("SOAK_SECONDS", "1.5"))
LONGEST_LIFE = min(SECONDS / 5, 5)
# By how much each may grow from one rest to the next: tables keep the size that they once needed.
SLACK = {"fds": 0, "threads": 0, "shared_maps": 15, "heap_kib": 256, "objects": 1000, "kib": 8192}
# A real driver's own tables are in the process's memory too.
SLACK_ON_A_GPU = {**SLACK, "heap_kib": 8192, "kib": 32768}
# Under load, the figures follow what is open at that moment.
SWING = {"fds": 60, "threads": 2, "shared_maps": 60, "heap_kib": 256, "objects": 1000, "kib": 32768}
# Each thread's cache of freed memory fills over minutes, and would count as in use.
ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0", "OPENBLAS_NUM_THREADS": "1"}


class Team:
    def __init__(self, spawn, directory):
        self.spawn, self.pipe, self.restarts = spawn, directory / "tokens", 0
        os.mkfifo(self.pipe)
        self.lasting = [self.enter(number) for number in range(2)]
        # They meet each other and themselves first, since those connections last.
        for token in self.each("cudashare.share(1, readers=2)"):
            self.each("cudashare.open(token)", token=token)

    def enter(self, number):
        process = self.spawn(None, env=ENVIRONMENT)
        code = "from harness.soak import Soak, resources; soak = Soak(*arguments)"
        process.start(code, unanswered=True, arguments=(self.pipe, number, 3))
        return process

    def each(self, code, **names):
        for process in self.lasting:
            process.start(code, **names)
        return [process.result() for process in self.lasting]

    def await_progress(self, processes):
        """Fails if one of them has read a wrong value, or checks no value of some kind for long."""
        deadline = time.monotonic() + 60
        for process, before in [(process, process("soak.progress()")) for process in processes]:
            while set(before.items()) & set((now := process("soak.progress()")).items()):
                assert time.monotonic() < deadline, f"something hangs: {before} became {now}"
                time.sleep(0.02)

    def run(self, seconds):
        """Returns the resources that each lasting process had after each restart."""
        self.each("soak.start()")
        samples, end = [], time.monotonic() + seconds
        for killed in itertools.cycle([True, True, False]):
            third = self.enter(2)
            third("soak.start()")
            self.await_progress([third, *self.lasting])
            time.sleep(random.uniform(0, LONGEST_LIFE))
            if killed:
                third("soak.progress()")
                third.kill()
            else:
                third("soak.rest()")
                assert third.exit() == 0
            self.restarts += 1
            samples.append(self.each("resources()"))
            if time.monotonic() >= end:
                return samples

    def rest(self):
        self.each("soak.rest()")
        assert all(self.each("settled(10)")), self.each("cudashare.stats()")


def growth(before, after, slack):
    pairs = zip(before, after)
    return [(key, a[key], b[key]) for a, b in pairs for key in a if b[key] - a[key] > slack[key]]


def extremes(choose, samples):
    return [{key: choose(row[key] for row in rows) for key in SLACK} for rows in zip(*samples)]


@pytest.mark.timeout(SECONDS + 300)
def test_values_stay_right_and_memory_descriptors_and_threads_stay_flat(spawn, backend, tmp_path):
    team, slack = Team(spawn, tmp_path), SLACK_ON_A_GPU if backend == "gpu" else SLACK
    team.run(SECONDS / 10)
    team.rest()
    before, samples = team.each("resources()"), team.run(SECONDS)
    team.rest()
    # Connections to the dead, and their pages, are closed in the background.
    deadline = time.monotonic() + 10
    while grown := growth(before, after := team.each("resources()"), slack):
        assert time.monotonic() < deadline, grown
        time.sleep(0.1)
    quarter = len(samples) // 4 + 1
    early, late = extremes(max, samples[:quarter]), extremes(min, samples[-quarter:])
    print(f"{team.restarts} restarts; checked {team.each('soak.checked')}")
    print(f"at rest {before} and then {after}\nunder load at most {early} and then at least {late}")
    assert not growth(early, late, {key: slack[key] + SWING[key] for key in slack})


@on_host
def test_control_a_leak_and_a_wrong_value_are_caught(spawn, tmp_path):
    team = Team(spawn, tmp_path)
    before = team.each("resources()")
    team.each(
        """
        tokens = [cudashare.share(fill(ours(), 1)) for _ in range(5000)]
        readers = [cudashare.Reader("leak/*") for _ in range(20)]
        """
    )
    assert {key for key, *_ in growth(before, team.each("resources()"), SLACK)} == set(SLACK)
    team.each("soak.start()")
    spawn(None)("cudashare.publish('value/2', (filled(1), 2))")
    with pytest.raises(RemoteError, match=r"read \{1\} in place of 2"):
        for _ in range(1000):
            team.await_progress(team.lasting)
