"""What a suite is asked for, and what it reports."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

PEER, OURS, FLOOR = "peer", "ours", "floor"
MEAN = "geometric mean"


@dataclass(frozen=True)
class Settings:
    rounds: int = 3
    only: tuple[str, ...] = ()
    model: Path | None = None

    def wants(self, case: str) -> bool:
        return not self.only or any(word in case for word in self.only)


@dataclass
class Run:
    """One side of a whole program."""

    wall: float  # seconds from the start of its process to the exit
    loop: float  # seconds of training
    memory: float  # peak bytes of all its processes
    scores: list[float]  # the first and the last


@dataclass
class Result:
    """Times are medians, in seconds."""

    case: str
    variant: str
    ours: float
    peers: dict[str, float] = field(default_factory=dict)
    # Times that are no peer's: the floor's, or another case's of ours.
    yardsticks: dict[str, float] = field(default_factory=dict)
    # The least speed-up over a peer or yardstick. To be within 1.1 times the floor is 1 / 1.1.
    targets: dict[str, float] = field(default_factory=dict)
    # Of replay buffers: ours under the variant's name, and each peer's.
    bytes_per_step: dict[str, float] = field(default_factory=dict)
    # Of whole programs, by side.
    runs: dict[str, Run] = field(default_factory=dict)

    def speed_up(self, over: str) -> float:
        return (self.peers | self.yardsticks)[over] / self.ours

    def margins(self) -> dict[str, float]:
        """For each target: below 1 is a miss."""
        return {over: self.speed_up(over) / least for over, least in self.targets.items()}

    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)


@dataclass
class Heat:
    """One run of one suite."""

    machine: str
    versions: dict[str, str]
    results: list[Result]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> Heat:
        saved = json.loads(path.read_text())
        for it in saved["results"]:
            it["runs"] = {side: Run(**run) for side, run in it.get("runs", {}).items()}
        return cls(saved["machine"], saved["versions"], [Result(**it) for it in saved["results"]])
