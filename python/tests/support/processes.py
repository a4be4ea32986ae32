"""What the tests of workers, waits and handles share."""

import contextlib
import gc
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import numpy as np
import pytdict

# Seconds after which a wait that should end has hung.
PATIENCE = 30


def numbered(rows=4):
    return pytdict.TensorDict({"x": np.arange(rows), "y": np.zeros(rows)}, [rows])


def unique_name():
    return f"pytdict-test-{uuid.uuid4().hex}"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def until_cancelled(task):
    wait_until(lambda: task.cancelled)
    return "cancelled"


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    return False


def descriptor_count():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


def script_environment():
    """One in which another Python finds this pytdict, and these helpers."""
    paths = [str(Path(pytdict.__file__).parents[1]), str(Path(__file__).parent)]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": ""}


def start_script(code):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=script_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(script):
    """Its exit code, output and errors, once every process that shares its pipes has ended."""
    with script:
        try:
            output, errors = script.communicate(timeout=PATIENCE)
        finally:
            script.kill()
    return script.returncode, output, errors


def run_script(code):
    status, output, errors = finish(start_script(code))
    assert (status, errors) == (0, ""), f"exit code {status}: {errors}"
    return output
