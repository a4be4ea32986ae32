"""The workers of a vector environment. Each steps one group, and this process may step another."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import pickle
import time
import zlib
from typing import Any

import numpy as np
from gymnasium.vector.utils import clear_mpi_env_vars

from pytdict._errors import WorkerError
from pytdict._ipc.pool import Pool
from pytdict._vector.failure import Failure
from pytdict._vector.group import NOTHING, EnvGroup, GroupConfig, run_in_worker


class Workers:
    def __init__(self, config: GroupConfig, workers: int, isolated: bool, pin: bool) -> None:
        groups = workers if isolated else workers + 1
        # Rounded so that this process, which comes last and has other work, never has the most.
        bounds = [-(-len(config.env_fns) * group // groups) for group in range(groups + 1)]
        shares = [range(*pair) for pair in itertools.pairwise(bounds)]
        self._shares = shares
        self._local = None if isolated else EnvGroup(config, shares[-1])
        self._command: Any = None
        self.is_drained = True
        """False from a send() until all its answers are in, which an exception can prevent."""
        # The CPU that wakes the workers is busy just then, so the kernel would put two on another.
        cpus = sorted(os.sched_getaffinity(0))
        with clear_mpi_env_vars():
            self.pool = Pool(
                run_in_worker,
                workers=workers,
                cpus=cpus if pin and workers == len(cpus) else None,
                init=lambda task: EnvGroup(config, shares[task.worker]),
                exit=lambda task: task.context.close(),
                # Workers' global generators repeat from run to run only if this process's does.
                seed=zlib.crc32(pickle.dumps(np.random.get_state())),
            )

    def drain(self) -> None:
        """Let an abandoned command finish, and drop its answers."""
        while not self.is_drained:
            try:
                self.pool.run(NOTHING)
                self.is_drained = True
            except WorkerError as error:
                if not error.alive:
                    self._explain(error)
                    raise

    def send(self, command: Any) -> None:
        self.is_drained = False
        self._command = command
        self.pool.send(command)

    def gather(self, timeout: float | None = None) -> list[Any]:
        """Do this process's share. Returns every group's answer, in order."""
        own = []
        if self._local:
            started = 0 if timeout is None else time.monotonic()
            own.append(self._local.execute(self._command))
            timeout = timeout and max(started + timeout - time.monotonic(), 0)
        try:
            answers = [*self.pool.wait(timeout=timeout).values(), *own]
        except TimeoutError:
            raise multiprocessing.TimeoutError("the environments did not answer in time") from None
        except WorkerError as error:
            self._explain(error)
            raise
        self.is_drained = True
        for answer in answers:
            if type(answer) is Failure:
                raise answer.exception()
        return answers

    def _explain(self, error: WorkerError) -> None:
        if error.worker is not None:
            rows = error.rows = self._shares[error.worker]
            error.add_note(f"That worker had environments {rows[0]} to {rows[-1]}.")

    def run(self, *command: Any, timeout: float | None = None) -> list[Any]:
        self.send(command)
        return self.gather(timeout)

    def close(self) -> None:
        """Workers get only the pool's grace to close any environments that are still open."""
        self.pool.close()
        if self._local:
            self._local.close()
