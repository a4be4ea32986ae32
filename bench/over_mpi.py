"""Send 900 small leaves between two ranks on this host, by pytdict over Open MPI and by tensordict
over gloo. Run it as bench/race --mpi.

The ranks pass the dict to and fro, and a figure is half of that round trip. For each of Open MPI's
transports one job times both sides, in interleaved rounds, and each figure is the median.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytdict.torch
import tensordict
import torch
from peer_cases import Backing, many, same
from tables import duration
from timing import CASE_SECONDS, MIN_SAMPLES

TARGET = 20
TRANSPORTS = {"shared memory": "self,vader", "TCP": "self,tcp"}
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class Form:
    """A dict, and the calls that move it to and from the other rank."""

    td: Any
    send: Callable[[], object]
    receive: Callable[[], object]


def leaves(package: Any = tensordict) -> Any:
    torch.manual_seed(0)
    return many(Backing("heap", Path(), package))


def our_forms(comm: pytdict.torch.Communicator) -> dict[str, Form]:
    def form(td: Any) -> Form:
        other = 1 - comm.rank
        return Form(td, partial(comm.send, td, other), partial(comm.recv_, td, other))

    return {"loose": form(leaves(pytdict.torch)), "one block": form(leaves(pytdict.torch).clone())}


def peer_forms(other: int) -> dict[tuple[str, str], Form]:
    def form(td: Any, prefix: str = "", **options: bool) -> Form:
        send, receive = getattr(td, f"{prefix}send"), getattr(td, f"{prefix}recv")
        return Form(td, partial(send, other, **options), partial(receive, other, **options))

    def block() -> Form:
        return form(leaves().consolidate(metadata=True), consolidated=True)

    return {
        ("loose", "send, recv"): form(leaves()),
        ("loose", "isend, irecv"): form(leaves(), "i"),
        # It can receive only into a block, so it is spared the copy back to the leaves.
        ("loose", "consolidated"): replace(block(), send=form(leaves(), consolidated=True).send),
        ("one block", "consolidated"): block(),
    }


def time_form(form: Form, world: Any) -> float:
    first, second = (form.receive, form.send) if world.rank else (form.send, form.receive)

    def one_way() -> float:
        start = time.perf_counter()
        first()
        second()
        return (time.perf_counter() - start) / 2

    one_way()
    count = world.bcast(max(MIN_SAMPLES, round(CASE_SECONDS / 2 / min(one_way(), one_way()))))
    median = statistics.median(one_way() for _ in range(count))
    for sender in (0, 1):
        form.send() if world.rank == sender else (form.td.zero_(), form.receive())
    if not same(pytdict.torch.TensorDict.from_tensordict(form.td), leaves(pytdict.torch)):
        sys.exit(f"rank {world.rank} received wrong values")
    return median


def run_rank(transport: str, store: str, rounds: int) -> None:
    from mpi4py.MPI import COMM_WORLD as world

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=world.rank, world_size=2)
    theirs = peer_forms(1 - world.rank)
    forms = [*our_forms(pytdict.torch.Communicator(world)).items(), *theirs.items()]
    timings = [{name: time_form(form, world) for name, form in forms} for _ in range(rounds)]
    torch.distributed.destroy_process_group()
    for layout, calls in theirs if world.rank == 0 else ():
        ours = statistics.median(timing[layout] for timing in timings)
        peer = statistics.median(timing[layout, calls] for timing in timings)
        cells = [transport, layout, calls, duration(ours), duration(peer), f"{peer / ours:.1f}x"]
        verdict = "met" if peer >= TARGET * ours else "MISSED"
        cells += [f"{TARGET}x", verdict] if calls == "send, recv" else ["-", ""]
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.as_rank:
        transport, store = args.as_rank
        return run_rank(transport, store, args.rounds)
    import pytdict.mpi  # noqa: F401 (it says what is missing)

    peers = ", ".join(f"{name} {version(name)}" for name in ("tensordict", "torch", "mpi4py"))
    print(f"{peers}; gloo over TCP; median of {args.rounds} rounds\n")
    print("| MPI over | leaves | peer's calls | pytdict | tensordict | speed-up | target | |")
    print("|:--|:--|:--|--:|--:|--:|--:|--:|", flush=True)
    # Binding a rank to a core would put gloo's own thread on the same one.
    ranks = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    script = [sys.executable, "-m", "mpi4py", __file__, "--rounds", str(args.rounds), "--as-rank"]
    for transport, components in TRANSPORTS.items():
        with tempfile.TemporaryDirectory(prefix="tdict-race-") as scratch:
            environment = os.environ | SETTINGS | {"OMPI_MCA_btl": components}
            command = [*ranks, *script, transport, f"{scratch}/store"]
            subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
