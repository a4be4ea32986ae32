"""The speed-ups as one picture."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from results import FLOOR, OURS, PEER, Heat, Result
from tables import duration, figure

PANELS = {"From C": ["runtime", "workers"], "From Python": ["python", "vector", "training"]}
# On top, if they have been run.
PROGRAMS = {"programs": "2 cores", "programs_on_gpu": "all cores and a GPU"}
SHOWN_VARIANTS = {"shm", "heap", "default", "Python"}
USUAL, FASTEST, INK = "#a9c7e8", "#1f5fa8", "#333333"
SIDES = {
    PEER: ("the peers' imports", USUAL),
    OURS: ("our imports", FASTEST),
    FLOOR: ("floor: the model and the environments alone", "#bbbbbb"),
}


def usual_peer(result: Result) -> str:
    """The one that its first target names."""
    return next(peer for peer in [*result.targets, *result.peers] if peer in result.peers)


def draw_bar(axes: Any, height: float, result: Result, peer: str, colour: str) -> None:
    ratio = result.speed_up(peer)
    axes.barh(height, ratio - 1, 0.42, left=1, color=colour)
    label = f" {figure(ratio)}× {peer}"
    axes.text(max(ratio, 1), height, label, va="center", fontsize=7, color=INK)


def draw_panel(axes: Any, title: str, results: list[Result]) -> None:
    for position, result in enumerate(results):
        usual, fastest = usual_peer(result), result.fastest_peer() or ""
        if usual != fastest:
            draw_bar(axes, position - 0.22, result, usual, USUAL)
        draw_bar(axes, position + 0.22 * (usual != fastest), result, fastest, FASTEST)
    axes.set(xscale="log", xlim=(0.07, 30_000), ylim=(len(results) - 0.4, -0.6), title=title)
    axes.set_yticks(range(len(results)), [result.case for result in results])
    axes.set_xticks([0.1, 1, 10, 100, 1000], ["0.1×", "1×", "10×", "100×", "1,000×"])
    axes.minorticks_off()
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)


def draw_programs(axes: Any, title: str, results: list[Result]) -> None:
    for place, (side, (name, colour)) in enumerate(SIDES.items()):
        heights = [position + 0.28 * (place - 1) for position in range(len(results))]
        times = [result.runs[side].wall for result in results]
        labels = [
            duration(time) + (f", {figure(result.speed_up(PEER))}×" if side == OURS else "")
            for time, result in zip(times, results, strict=True)
        ]
        bars = axes.barh(heights, times, 0.27, color=colour, label=name)
        axes.bar_label(bars, labels, padding=2, fontsize=7, color=INK)
    axes.set(ylim=(len(results) - 0.5, -0.5), title=title, xlabel="Seconds from start to exit")
    axes.set_yticks(range(len(results)), [result.case for result in results])
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def draw_all_programs(part: Any, heats: dict[str, Heat]) -> None:
    (row,) = part.subplots(1, len(heats), squeeze=False)
    for axes, (suite, heat) in zip(row, heats.items(), strict=True):
        draw_programs(axes, f"Whole programs, on {PROGRAMS[suite]}", heat.results)
    part.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(SIDES))


def draw(heats: dict[str, Heat], path: Path) -> None:
    # Text stays text, and ids and dates are fixed, so that the file is small and repeatable.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "race", "font.size": 8}):
        programs = {suite: heats[suite] for suite in PROGRAMS if suite in heats}
        picture = Figure(figsize=(10, 10.5 if programs else 6.5), layout="constrained")
        cases: Any = picture
        if programs:
            top, cases = picture.subfigures(2, 1, height_ratios=[4, 6.5])
            draw_all_programs(top, programs)
        for axes, (title, suites) in zip(cases.subplots(1, 2), PANELS.items(), strict=True):
            results = [result for suite in suites for result in heats[suite].results]
            draw_panel(axes, title, [r for r in results if r.peers and r.variant in SHOWN_VARIANTS])
        cases.supxlabel(
            "Speed-up over the fastest peer (dark), and over the usual one where that is another "
            f"(light). {heats['runtime'].machine}.",
            fontsize=8,
        )
        picture.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {}
        )
