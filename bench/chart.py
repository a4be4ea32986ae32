"""The speed-ups as one picture."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from results import Heat, Result
from tables import figure

PANELS = {"From C": ["runtime", "workers"], "From Python": ["python", "vector", "training"]}
SHOWN_VARIANTS = {"shm", "heap", "default", "Python"}
USUAL, FASTEST, INK = "#a9c7e8", "#1f5fa8", "#333333"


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


def draw(heats: dict[str, Heat], path: Path) -> None:
    # Text stays text, and ids and dates are fixed, so that the file is small and repeatable.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "race", "font.size": 8}):
        picture = Figure(figsize=(10, 6.5), layout="constrained")
        for axes, (title, suites) in zip(picture.subplots(1, 2), PANELS.items(), strict=True):
            results = [result for suite in suites for result in heats[suite].results]
            draw_panel(axes, title, [r for r in results if r.peers and r.variant in SHOWN_VARIANTS])
        picture.supxlabel(
            "Speed-up over the fastest peer (dark), and over the usual one where that is another "
            f"(light). {heats['runtime'].machine}.",
            fontsize=8,
        )
        picture.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {}
        )
