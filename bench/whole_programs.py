"""The programs in programs/, each with the peers' imports, with ours, and as its floor."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median

from results import FLOOR, MEAN, OURS, PEER, Result, Run, Settings

FOLDER = Path(__file__).resolve().parent / "programs"
PROGRAMS = ["torchrl_ppo", "torchrl_dqn", "torchrl_sac", "sb3_ppo", "offline"]
SIDES = [PEER, OURS, FLOOR]
SAMPLING_SHARE = 0.01  # of the cores' time, at most


def sizes_in(path: str) -> dict[str, int]:
    found = re.findall(r"^(\w+): +(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return {name: int(size) * 1024 for name, size in found}


def process_tree(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent = int(stat.read_text().rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    tree = [root]
    for pid in tree:
        tree += children.get(pid, [])
    return tree


def memory_of(root: int, shared_before: int) -> int:
    """The tree's proportional set size, and any shared memory that it reserved but has not used."""
    total = shared = 0
    for pid in process_tree(root):
        with contextlib.suppress(OSError):
            sizes = sizes_in(f"/proc/{pid}/smaps_rollup")
            total += sizes.get("Pss", 0)
            shared += sizes.get("Pss_Shmem", 0)
    return total + max(0, sizes_in("/proc/meminfo")["Shmem"] - shared_before - shared)


def run_once(script: Path, *arguments: str) -> Run:
    shared_before, cores = sizes_in("/proc/meminfo")["Shmem"], len(os.sched_getaffinity(0))
    samples, ended = [0], threading.Event()

    def sample(pid: int) -> None:
        cost = 0.0
        while not ended.wait(max(0.25, cost / SAMPLING_SHARE / cores)):
            before = time.thread_time()
            samples.append(memory_of(pid, shared_before))
            cost = time.thread_time() - before

    # Not a pipe, which a process that outlives the program could hold open.
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, script, *arguments], stdout=output) as process:
            threading.Thread(target=sample, args=[process.pid], daemon=True).start()
        wall = time.perf_counter() - start
        ended.set()
        output.seek(0)
        reports = [line for line in output if line.startswith('{"loop"')]
    if process.returncode or not reports:
        sys.exit(f"race: {script.name} {' '.join(arguments)} failed")
    report = json.loads(reports[-1])
    return Run(wall, report["loop"], max(samples), report["scores"][:1] + report["scores"][-1:])


def median_run(runs: list[Run]) -> Run:
    return Run(
        median(run.wall for run in runs),
        median(run.loop for run in runs),
        median(run.memory for run in runs),
        [median(scores) for scores in zip(*(run.scores for run in runs), strict=True)],
    )


def result_of(case: str, device: str, runs: dict[str, Run], target: float) -> Result:
    peer, ours, floor = (runs[side].wall for side in SIDES)
    return Result(case, device, ours, {PEER: peer}, {FLOOR: floor}, {PEER: target}, runs=runs)


def mean_of(results: list[Result]) -> Result:
    runs = {
        side: Run(
            geometric_mean(result.runs[side].wall for result in results),
            geometric_mean(result.runs[side].loop for result in results),
            geometric_mean(result.runs[side].memory for result in results),
            [],
        )
        for side in SIDES
    }
    return result_of(MEAN, results[0].variant, runs, 2)


def race(settings: Settings, device: str) -> Iterator[Result]:
    results = []
    for name in filter(settings.wants, PROGRAMS):
        script = FOLDER / f"{name}.py"
        if name == "offline":  # its first run writes the data set
            run_once(script, "--side=peer", "--fraction=0.01")
        runs: dict[str, list[Run]] = {side: [] for side in SIDES}
        for seed in range(settings.rounds):
            for side in SIDES:
                arguments = f"--side={side}", f"--device={device}", f"--seed={seed}"
                runs[side].append(run_once(script, *arguments))
        results.append(result_of(name, device, {it: median_run(runs[it]) for it in SIDES}, 1))
        yield results[-1]
    if len(results) == len(PROGRAMS):
        yield mean_of(results)


def programs(settings: Settings) -> Iterator[Result]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    yield from race(settings, "cpu")


def programs_on_gpu(settings: Settings) -> Iterator[Result]:
    # In another process, or this one would take a share of the libraries' memory.
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", probe]).returncode == 0:
        yield from race(settings, "cuda")
