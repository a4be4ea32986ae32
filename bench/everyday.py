"""What a program does to a small dict all the time, on pytdict.torch and on tensordict."""

from __future__ import annotations

import pickle
import statistics
import time
import timeit
from collections.abc import Iterator
from typing import Any

import pytdict.torch
import tensordict
import torch
from results import Result, Settings

ROWS = 256
TURNS_IN_A_ROUND, TURN_SECONDS = 5, 0.01
LEAST, LEAST_MEAN = 0.9, 3

OPERATIONS = {
    "get": "td['observation']",
    "get_nested": "td['next', 'reward']",
    "get_sub_dict": "td['next']",
    "set": "td.set('action', action)",
    "set_nested": "td.set(('next', 'reward'), reward)",
    "set_in_place": "td.set_('action', action)",
    "construct": "TensorDict(tensors, [ROWS])",
    "items": "list(td.items(True, True))",
    "keys": "list(td.keys(True, True))",
    "contains": "'action' in td.keys()",
    "batch_size": "td.batch_size",
    "to_dict": "td.to_dict()",
    "clone": "td.clone()",
    "copy": "td.copy()",
    "select": "td.select('observation', ('next', 'reward'))",
    "exclude": "td.exclude('next')",
    "update": "td.update(other)",
    "apply": "td.apply(torch.clone)",
    "add": "floats + floats",
    "index_int": "td[3]",
    "index_int_and_read": "(row := td[3])['observation'], row['action'], row['next', 'reward']",
    "index_slice": "td[16:48]",
    "index_tensor": "td[picks]",
    "index_mask": "td[mask]",
    "write_row": "td.__setitem__(3, steps[0]) or td",
    "stack": "torch.stack(steps)",
    "cat": "torch.cat([td, other])",
    "unbind": "episode.unbind(0)",
    "reshape": "td.reshape(16, 16)",
    "to_dtype": "td.to(torch.float64)",
    "pickle": "pickle.loads(pickle.dumps(td))",
}


def draw_tensors(*batch: int) -> dict[str, Any]:
    """Ten leaves, as an environment and a policy give them."""

    def state() -> dict[str, Any]:
        ends = {name: torch.rand(*batch, 1) < 0.1 for name in ("done", "terminated")}
        return {"observation": torch.randn(*batch, 17), **ends}

    return {
        **state(),
        "action": torch.randn(*batch, 6),
        "log_prob": torch.randn(batch),
        "step_count": torch.randint(1000, (*batch, 1)),
        "next": {**state(), "reward": torch.randn(*batch, 1)},
    }


def variables(package: Any) -> dict[str, Any]:
    torch.manual_seed(0)

    def draw(*batch: int) -> Any:
        return package.TensorDict(draw_tensors(*batch), batch)

    dicts = {"td": draw(ROWS), "other": draw(ROWS), "floats": draw(ROWS).float()}
    dicts |= {"episode": draw(16), "steps": [draw() for _ in range(16)]}
    indices = {"picks": torch.randint(ROWS, (64,)), "mask": torch.rand(ROWS) < 0.5}
    leaves = {"action": torch.randn(ROWS, 6), "reward": torch.randn(ROWS, 1)}
    names = {"torch": torch, "pickle": pickle, "ROWS": ROWS, "TensorDict": package.TensorDict}
    return dicts | indices | leaves | names | {"tensors": draw_tensors(ROWS)}


def seen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict | tensordict.TensorDictBase):
        return [(key, seen(entry)) for key, entry in value.items()]
    return [seen(item) for item in value] if isinstance(value, list | tuple) else value


def race(case: str, rounds: int) -> Result:
    """In CPU time, in short turns, so that a slow spell of the machine hits both alike."""
    code, scopes = OPERATIONS[case], [variables(pytdict.torch), variables(tensordict)]
    if seen(eval(code, scopes[0])) != seen(eval(code, scopes[1])):
        raise SystemExit(f"the results of {code} differ")
    timers = [timeit.Timer(code, timer=time.process_time, globals=scope) for scope in scopes]
    calls = [int(TURN_SECONDS / max(timer.timeit(20) / 20, 5e-8)) + 1 for timer in timers]
    turns = [
        [timer.timeit(count) / count for timer, count in zip(timers, calls, strict=True)]
        for _ in range(rounds * TURNS_IN_A_ROUND)
    ]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    return Result(case, "", ours, {"tensordict": theirs}, targets={"tensordict": LEAST})


def everyday(settings: Settings) -> Iterator[Result]:
    torch.set_num_threads(1)
    pytdict.set_threads(1)
    results = [race(case, settings.rounds) for case in filter(settings.wants, OPERATIONS)]
    yield from results
    if len(results) == len(OPERATIONS):
        ours = statistics.geometric_mean(it.ours for it in results)
        theirs = statistics.geometric_mean(it.peers["tensordict"] for it in results)
        peers, targets = {"tensordict": theirs}, {"tensordict": float(LEAST_MEAN)}
        yield Result("geometric mean", "", ours, peers, targets=targets)
