"""bench/race runs, and its verdicts follow from its figures."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).resolve().parents[3] / "bench"


@pytest.fixture(autouse=True)
def bench_on_path(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)


def heat_of(ours):
    from results import FLOOR, Heat, Result

    peers, targets = {"tensordict": 8e-6, "NumPy": 3e-6}, {"tensordict": 4, FLOOR: 1 / 1.1}
    return Heat("2 cores", {}, [Result("copy", "shm", ours, peers, {FLOOR: 1e-6}, targets)])


@pytest.mark.parametrize(
    "ours, speed_up, verdicts",
    [
        (1e-6, "3.00×", "8.00× tensordict (≥ 4); 1.00× the time of floor (≤ 1.1)"),
        (2e-6, "1.50×", "4.00× tensordict (≥ 4); **missed: 2.00× the time of floor (≤ 1.1)**"),
        (
            4e-6,
            "0.750×",
            "**missed: 2.00× tensordict (≥ 4)**; **missed: 4.00× the time of floor (≤ 1.1)**",
        ),
    ],
)
def test_a_row_has_the_fastest_peer_and_every_verdict(ours, speed_up, verdicts):
    from tables import row

    assert row(heat_of(ours).results[0])[-3:] == ["NumPy, 3.00 µs", speed_up, verdicts]


def test_the_worst_ratio_comes_first():
    from tables import closest_calls

    lines = closest_calls({"good": heat_of(1e-6), "bad": heat_of(2e-6)}, 2).splitlines()[2:]
    assert [(line[:6], line[-7:]) for line in lines] == [
        ("| bad ", " 0.55 |"),
        ("| bad ", " 1.00 |"),
    ]


def test_the_chart_names_both_peers(tmp_path):
    pytest.importorskip("matplotlib")
    import chart

    heats = {suite: heat_of(1e-6) for suites in chart.PANELS.values() for suite in suites}
    chart.draw(heats, tmp_path / "race.svg")
    picture = (tmp_path / "race.svg").read_text()
    assert picture.count("8.00× tensordict") == picture.count("3.00× NumPy") == len(heats)


def heat_of_programs():
    from results import Heat, Run
    from whole_programs import mean_of, result_of

    def result(name, ours):
        runs = {"peer": Run(40, 30, 2e9, [-1200, -150]), "floor": Run(8, 4, 5e8, [])}
        return result_of(name, "cpu", runs | {"ours": Run(ours, 6, 1e9, [-1200, 0.5])}, 1)

    results = [result("fast", 12.5), result("slow", 50)]
    return Heat("2 cores", {}, [*results, mean_of(results)])


def test_the_table_of_programs_marks_each_miss(tmp_path):
    from results import Heat
    from tables import table_of_programs

    heat_of_programs().save(tmp_path / "heat.json")
    lines = table_of_programs(Heat.load(tmp_path / "heat.json").results).splitlines()
    assert lines[2] == (
        "| fast | 40.0 s | 12.5 s | 8.00 s | 3.20× (≥ 1) | 5.00× | 2,000 MB | 1,000 MB "
        "| −1,200 to −150 | −1,200 to 0.500 |"
    )
    assert "| **missed: 0.800× (≥ 1)** |" in lines[3]
    assert "| geometric mean | 40.0 s | 25.0 s | 8.00 s | **missed: 1.60× (≥ 2)** |" in lines[4]


def test_the_table_of_programs_marks_a_side_that_learns_otherwise():
    from tables import table_of_programs

    results = heat_of_programs().results
    results[0].runs["ours"].scores = [-1200, -900]
    assert "**unlike: −1,200 to −900**" in table_of_programs(results)


def test_the_chart_starts_with_the_programs_of_each_machine(tmp_path):
    pytest.importorskip("matplotlib")
    import chart

    heats = {suite: heat_of(1e-6) for suites in chart.PANELS.values() for suite in suites}
    chart.draw(heats | dict.fromkeys(chart.PROGRAMS, heat_of_programs()), tmp_path / "race.svg")
    top = (tmp_path / "race.svg").read_text().partition("× NumPy")[0]
    assert top.count("Whole programs") == top.count("12.5 s, 3.20×") == 2


def test_the_memory_of_a_program_has_its_children_and_shared_pages_once():
    from whole_programs import memory_of

    program = """
import mmap, os, sys
shared = mmap.mmap(-1, 100 << 20)
def fill(): shared[::4096] = b"x" * (len(shared) // 4096)
fill()
if os.fork():
    os.wait()
else:
    fill()
    own = b"x" * (100 << 20)
    print(flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        process.stdout.readline()
        # Other tests change the machine's total of shared memory.
        assert 200 << 20 < memory_of(process.pid, shared_before=1 << 60) < 250 << 20


def test_one_case_runs_from_start_to_table(tmp_path):
    for package in ("matplotlib", "safetensors", "tensordict"):
        pytest.importorskip(package)
    if not (BENCH.parent / "build/examples/tdbench").exists():
        pytest.skip("tdbench has not been built")
    options = ["runtime", "--case", "zero_row", "--rounds", "1", "--out", tmp_path]
    subprocess.run([sys.executable, "-B", BENCH / "race.py", *options], check=True)
    table = (tmp_path / "race.md").read_text()
    assert "\n| zero_row | shm |" in table and "\n| zero_row | memmap |" in table
