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


def test_one_case_runs_from_start_to_table(tmp_path):
    for package in ("matplotlib", "safetensors", "tensordict"):
        pytest.importorskip(package)
    if not (BENCH.parent / "build/examples/tdbench").exists():
        pytest.skip("tdbench has not been built")
    options = ["runtime", "--case", "zero_row", "--rounds", "1", "--out", tmp_path]
    subprocess.run([sys.executable, "-B", BENCH / "race.py", *options], check=True)
    table = (tmp_path / "race.md").read_text()
    assert "\n| zero_row | shm |" in table and "\n| zero_row | memmap |" in table
