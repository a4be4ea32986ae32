"""Behaviour cloning from a memory-mapped data set, through a DataLoader.

The loader is set up as in tensordict's tutorials on data sets. The data have the size and the row
of D4RL's halfcheetah-expert, but come from a scripted controller, and the first run writes them.
The network, the batch size and the optimizer are those of TD3+BC, D4RL's usual baseline. The scores
are mean losses.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import torch
from common import options, training
from torch import nn
from torch.utils.data import DataLoader

if options.side == "ours":
    from pytdict.torch import TensorDict
else:
    from tensordict import TensorDict  # type: ignore[no-redef]

DATA = Path(__file__).resolve().parents[2] / "build/race-data/expert"
EPISODES, STEPS, OBSERVATION, ACTION = 1000, 1000, 17, 6
BATCH_SIZE, EPOCHS, REPORTS = 256, 5, 20
UPDATES_PER_REPORT = max(
    1, int(options.fraction * EPOCHS * EPISODES * STEPS / BATCH_SIZE / REPORTS)
)


def write_data() -> None:
    """A fixed nonlinear controller drives a noisy linear system."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    hidden, output = noise(OBSERVATION, 64) / 3, noise(64, ACTION) / 6
    effect = noise(ACTION, OBSERVATION) / 10
    states, actions = [noise(EPISODES, OBSERVATION)], []
    for _ in range(STEPS):
        actions.append(((states[-1] @ hidden).tanh() @ output).tanh())
        states.append(0.8 * states[-1] + actions[-1] @ effect + noise(EPISODES, OBSERVATION) / 2)
    state, action = torch.stack(states, 1), torch.stack(actions, 1)
    truncated = torch.zeros(EPISODES, STEPS, 1, dtype=torch.bool)
    truncated[:, -1] = True
    after = {
        "observation": state[:, 1:],
        "reward": -state[:, 1:].square().mean(-1, keepdim=True),
        "done": truncated,
        "terminated": torch.zeros_like(truncated),
        "truncated": truncated,
    }
    rows = {"observation": state[:, :-1], "action": action, "next": after}
    DATA.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA.parent) as scratch:
        TensorDict(rows, [EPISODES, STEPS]).reshape(-1).memmap(f"{scratch}/data")
        Path(scratch, "data").rename(DATA)


def main() -> None:
    if not DATA.exists():
        write_data()
    torch.manual_seed(options.seed)
    policy = nn.Sequential(
        *(nn.Linear(OBSERVATION, 256), nn.ReLU()),
        *(nn.Linear(256, 256), nn.ReLU()),
        *(nn.Linear(256, ACTION), nn.Tanh()),
    ).to(options.device)
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-4)

    data = TensorDict.load_memmap(DATA)
    batches: Iterable[Any]
    if options.side == "floor":
        kept = data[torch.randint(len(data), [BATCH_SIZE])].to(options.device)
        batches = repeat(kept.to_dict())
    else:
        loader = DataLoader(data, BATCH_SIZE, shuffle=True, collate_fn=lambda batch: batch)
        batches = (batch.to(options.device) for batch in chain.from_iterable(repeat(loader)))

    with training() as scores:
        for _ in range(REPORTS):
            total = torch.zeros((), device=options.device)
            for batch in islice(batches, UPDATES_PER_REPORT):
                loss = nn.functional.mse_loss(policy(batch["observation"]), batch["action"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.detach()
            scores.append(float(total) / UPDATES_PER_REPORT)


if __name__ == "__main__":
    main()
