"""Race libtdict against its peers and the floor, and write the tables and a chart.

With no SUITE it runs all, which takes about an hour, and wants a machine with nothing else to do.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import platform
import re
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import tables
from results import Heat, Settings

ROOT = Path(__file__).resolve().parents[1]
OTHER_SCRIPTS = {"--gpu": "gpu.py", "--mpi": "over_mpi.py"}


@dataclass(frozen=True)
class Suite:
    module: str  # which has a function of the suite's name
    about: str
    packages: tuple[str, ...] = ("tensordict", "torch", "numpy")


SIMULATORS = ("gymnasium", "ale-py", "envpool", "pufferlib-core")
PROGRAMS = ("torchrl", "tensordict", "stable-baselines3", "torch", "gymnasium", "ale-py")
SUITES = {
    "programs": Suite("whole_programs", "five training programs, on two cores", PROGRAMS),
    "programs_on_gpu": Suite("whole_programs", "the same on every core and a GPU", PROGRAMS),
    "rollout": Suite("torchrl_rollout", "TorchRL's ParallelEnv", ("torchrl", "gymnasium")),
    "torchrl_replay": Suite("torchrl_replay", "TorchRL's replay buffers", ("torchrl", "torch")),
    "sb3": Suite("sb3_cases", "Stable-Baselines3's parts", ("stable-baselines3", "gymnasium")),
    "runtime": Suite("from_c", "views, writes, copies, sharing and opening, from C"),
    "workers": Suite("from_c", "pools, replay buffers and boards", ("torchrl", "cpprb")),
    "pauses": Suite("pauses", "a pool's round after a pause, on two cores", ("pytdict",)),
    "pauses_all_cores": Suite("pauses", "the same on every core", ("pytdict",)),
    "queues": Suite("queues", "items from one process to another", ("faster-fifo",)),
    "python": Suite("from_python", "the same code on pytdict and tensordict"),
    "everyday": Suite("everyday", "31 small operations on pytdict and tensordict"),
    "vector": Suite("vector", "environments, on two cores", (*SIMULATORS, "torchrl")),
    "vector_all_cores": Suite("vector", "the same on every core", SIMULATORS),
    "training": Suite("training", "the embedding bag and the optimizer", ("torch",)),
    "files": Suite("files", "opening and saving 500 MB", ("safetensors",)),
    "frames": Suite("frames", "replay of Atari frames, and its memory", ("torchrl", "cpprb")),
    "tenfold": Suite("from_c", "the runtime with ten times the rows or leaves"),
    "growth": Suite("from_c", "what ten times the size costs, far out of cache", ("pytdict",)),
    "cores": Suite("from_c", "on 1, 2, 4, 8 and 16 cores, as far as there are any"),
}


def machine() -> str:
    found = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = found.get("model name", platform.machine())
    kind = f" (family {found['cpu family']}, model {found['model']})" if "model" in found else ""
    return f"{len(os.sched_getaffinity(0))} cores of {name}{kind}"


def run_here(name: str, settings: Settings, out: Path) -> None:
    suite = SUITES[name]
    if "torchrl" not in suite.packages:
        sys.path.insert(0, f"{sys.prefix}/newest")
    heat = Heat(machine(), {package: version(package) for package in suite.packages}, [])
    for result in getattr(importlib.import_module(suite.module), name)(settings):
        print(name, tables.line(tables.row(result)), file=sys.stderr, flush=True)
        heat.results.append(result)
    heat.save(out / f"{name}.json")


def run(name: str, settings: Settings, out: Path) -> None:
    """In a new process, so that no suite inherits another's threads, heap or affinity."""
    process = multiprocessing.get_context("spawn").Process(
        target=run_here, args=(name, settings, out)
    )
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"race: the suite '{name}' failed")


def section(name: str, heat: Heat) -> str:
    special = {"cores": tables.table_by_cores, "frames": tables.table_with_buffers}
    special |= dict.fromkeys(("programs", "programs_on_gpu"), tables.table_of_programs)
    table = special.get(name, tables.table)
    return f"{table(heat.results)}\n\n{tables.setting(heat)}"


def publish(heats: dict[str, Heat]) -> None:
    page = ROOT / "docs/reference/performance.md"
    text = page.read_text()
    for name, heat in heats.items():
        before, start, rest = text.partition(f"<!-- race: {name} -->\n")
        _, end, after = rest.partition("\n<!-- end -->")
        if not end:
            sys.exit(f"race: {page} has no place for '{name}'")
        text = before + start + section(name, heat) + end + after
    page.write_text(text)


def report(heats: dict[str, Heat], out: Path, to_docs: bool) -> None:
    import chart

    parts = [f"## {name}\n\n{section(name, heat)}\n" for name, heat in heats.items()]
    parts.append(f"## The five worst ratios to target\n\n{tables.closest_calls(heats, 5)}\n")
    (out / "race.md").write_text("\n".join(parts))
    print(*parts, sep="\n")
    if all(suite in heats for suites in chart.PANELS.values() for suite in suites):
        chart.draw(heats, out / "race.svg")
        if to_docs:
            chart.draw(heats, ROOT / "docs/reference/race.svg")
    if to_docs:
        publish(heats)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/race",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="suites:\n"
        + "".join(f"  {name:18}{suite.about}\n" for name, suite in SUITES.items())
        + "\nWith --gpu or --mpi first, it prints the figures for a GPU or for MPI instead.",
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE")
    add("--case", action="append", default=[], help="only cases with this in their name")
    add("--rounds", type=int, default=3, help="each figure is their median (default: 3)")
    add("--model", type=Path, help="in 'files', also read this float32 safetensors file")
    add("--no-run", action="store_true", help="report the results that are already there")
    add("--out", type=Path, default=ROOT / "build/race", help="default: build/race")
    add("--publish", action="store_true", help="put the tables and the chart in docs/")
    options = parser.parse_args()
    for name in options.suites:
        if name not in SUITES:
            parser.error(f"no suite is called '{name}'")
        if options.no_run and not (options.out / f"{name}.json").exists():
            parser.error(f"the suite '{name}' has not been run")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.publish and options.case:
        parser.error("--publish replaces whole tables, so it does not go with --case")
    return options


def main() -> None:
    if script := OTHER_SCRIPTS.get(sys.argv[1] if sys.argv[1:] else ""):
        os.execv(sys.executable, [sys.executable, "-B", f"{ROOT}/bench/{script}", *sys.argv[2:]])
    options = parse()
    names = options.suites or list(SUITES)
    options.out.mkdir(parents=True, exist_ok=True)
    for name in () if options.no_run else names:
        run(name, Settings(options.rounds, tuple(options.case), options.model), options.out)
    paths = {name: options.out / f"{name}.json" for name in names}
    heats = {name: Heat.load(path) for name, path in paths.items() if path.exists()}
    heats = {name: heat for name, heat in heats.items() if heat.results}
    if not heats:
        sys.exit("race: there are no results; no case has such a name, or none has been run")
    report(heats, options.out, options.publish)


if __name__ == "__main__":
    main()
