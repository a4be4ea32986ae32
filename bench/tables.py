"""Results as Markdown."""

from __future__ import annotations

from results import FLOOR, OURS, PEER, Heat, Result, Run


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds * 1e9)} ns"


def verdict(result: Result, over: str) -> str:
    """A target of being nearly as fast reads better as a bound on the time."""
    least, reached = result.targets[over], result.speed_up(over)
    if least >= 1 or over in result.peers:
        text = f"{figure(reached)}× {over} (≥ {least:g})"
    else:
        text = f"{figure(1 / reached)}× the time of {over} (≤ {1 / least:.3g})"
    return text if reached >= least else f"**missed: {text}**"


def row(result: Result) -> list[str]:
    peer, floor = result.fastest_peer(), result.yardsticks.get(FLOOR)
    versus = [verdict(result, over) for over in result.targets]
    if "tensordict" in result.peers.keys() - {peer, *result.targets}:
        versus.append(f"{figure(result.speed_up('tensordict'))}× tensordict")
    return [
        result.case,
        result.variant,
        duration(result.ours),
        f"{result.ours / floor:.2f}" if floor else "",
        f"{peer}, {duration(result.peers[peer])}" if peer else "",
        f"{figure(result.speed_up(peer))}×" if peer else "",
        "; ".join(versus),
    ]


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(results: list[Result]) -> str:
    """Without the columns that would be empty."""
    heads = ["Case", "", "Ours", "÷ floor", "Fastest peer", "Speed-up", "Against (target)"]
    rules = [":--", ":--", "--:", "--:", ":--", "--:", ":--"]
    rows = [row(result) for result in results]
    used = [column for column in range(len(heads)) if any(cells[column] for cells in rows)]
    return "\n".join(line([cells[column] for column in used]) for cells in [heads, rules, *rows])


def table_by_cores(results: list[Result]) -> str:
    def cell(result: Result) -> str:
        peer = result.fastest_peer()
        return duration(result.ours) + (f" ({result.speed_up(peer):.1f}×)" if peer else "")

    counts = list(dict.fromkeys(result.variant for result in results))
    rows = [
        [case, *(cell(result) for result in results if result.case == case)]
        for case in dict.fromkeys(result.case for result in results)
    ]
    return "\n".join(map(line, [["Cores", *counts], [":--", *["--:"] * len(counts)], *rows]))


def table_with_buffers(results: list[Result]) -> str:
    """The usual table, and then every replay buffer's times and memory."""
    cases = list(dict.fromkeys(result.case for result in results))
    times = {(it.case, it.variant): it.ours for it in results}
    times |= {(it.case, peer): time for it in results for peer, time in it.peers.items()}
    sizes = {name: size for it in results for name, size in it.bytes_per_step.items()}
    rows = [
        [name if name in results[0].peers else f"Ours, {name}"]
        + [*(duration(times[case, name]) for case in cases), figure(sizes[name])]
        for name in sorted(sizes, key=lambda name: name in results[0].peers)
    ]
    heads = [["Buffer", *cases, "Bytes per step"], [":--", *["--:"] * (len(cases) + 1)]]
    return "\n".join([table(results), "", *map(line, heads + rows)])


def learn_alike(peer: Run, ours: Run) -> bool:
    """Whether our last score is as near the peer's as a quarter of its first or last, by size."""
    if not peer.scores:
        return True
    return abs(ours.scores[-1] - peer.scores[-1]) <= max(map(abs, peer.scores)) / 4


def table_of_programs(results: list[Result]) -> str:
    def cells(result: Result) -> list[str]:
        peer, ours = result.runs[PEER], result.runs[OURS]
        speed_up = f"{figure(result.speed_up(PEER))}× (≥ {result.targets[PEER]:g})"
        return [
            result.case,
            *(duration(result.runs[side].wall) for side in (PEER, OURS, FLOOR)),
            speed_up if result.margins()[PEER] >= 1 else f"**missed: {speed_up}**",
            f"{figure(peer.loop / ours.loop)}×",
            *(f"{run.memory / 1e6:,.0f} MB" for run in (peer, ours)),
            scores(peer),
            scores(ours) if learn_alike(peer, ours) else f"**unlike: {scores(ours)}**",
        ]

    def scores(run: Run) -> str:
        return " to ".join("−" * (value < 0) + figure(abs(value)) for value in run.scores)

    heads = ["Program", "Peer", "Ours", "Floor", "Speed-up (target)", "Training loop alone"]
    heads += ["Peer's memory", "Our memory", "Peer's scores", "Our scores"]
    return "\n".join(map(line, [heads, [":--", *["--:"] * 9], *map(cells, results)]))


def setting(heat: Heat) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in heat.versions.items())
    return f"{heat.machine}; {versions}."


def closest_calls(heats: dict[str, Heat], count: int) -> str:
    calls = [
        (margin, [suite, result.case, result.variant, verdict(result, over), f"{margin:.2f}"])
        for suite, heat in heats.items()
        for result in heat.results
        for over, margin in result.margins().items()
    ]
    heads = [["Suite", "Case", "", "Against (target)", "Margin"], [":--"] * 4 + ["--:"]]
    return "\n".join(map(line, heads + [cells for _, cells in sorted(calls)[:count]]))
