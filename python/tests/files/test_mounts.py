"""Saving and loading on the mounts that containers and clusters have.

Each test runs again in a child that has mounts of its own, so it needs root or user namespaces.
"""

import contextlib
import functools
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from processes import run_script, wait_until
from pytdict import TensorDict, lazy_stack

NAMES = ["d", "a.tdict", "a.safetensors", "a.consolidated", "a.npz", "a.lz4"]


def sample(value):
    """Odd and even values have different keys."""
    member = TensorDict({"y": np.full(50_000, value)}, [])
    entries = {"x": np.full(4, value), f"k{value % 2}": np.ones(1)}
    return TensorDict({**entries, "members": lazy_stack([member] * (2 + value % 2))}, [])


def value_at(path):
    td = TensorDict.open(path)
    value = int(td["x"][0])
    assert td.equals(sample(value))
    return value


def hidden_names():
    """FUSE itself hides a removed file until it has heard that the last user has let go."""
    return [str(it) for it in Path().rglob(".*") if not it.name.startswith(".fuse_hidden")]


def mount(*words):
    subprocess.run(["mount", *words], check=True)


@contextlib.contextmanager
def mounted(kind):
    """Works in a directory whose names are all of sample(1), on that kind of mount."""
    for name in ("below", "upper", "work", "on"):
        os.mkdir(name)
    os.chdir("below")
    if kind == "volume":
        os.mkdir("d")
        mount("-t", "tmpfs", "none", "d")
    for name in NAMES:
        sample(1).save(name)
    os.chdir("..")
    with contextlib.ExitStack() as stack:
        if kind == "overlay":
            mount("-t", "overlay", "-o", "lowerdir=below,upperdir=upper,workdir=work", "none", "on")
        elif kind == "fuse":
            server = stack.enter_context(subprocess.Popen(["bindfs", "-f", "below", "on"]))
            stack.callback(server.terminate)
            wait_until(lambda: os.path.ismount("on"))
        else:
            mount("--rbind", "below", "on")
        os.chdir("on")
        yield


@functools.cache
def can_run(*command):
    return subprocess.run([*UNSHARE, *command], capture_output=True).returncode == 0


UNSHARE = ["unshare", "--mount"] + (["--map-root-user"] if os.geteuid() else [])


def on_mounts(*kinds):
    def decorate(body):
        @pytest.mark.parametrize("kind", kinds or ["volume", "overlay", "fuse"])
        def test(kind, scratch):
            if not can_run("mount", "-t", "tmpfs", "none", str(scratch.parent)):
                pytest.skip("mounting is not permitted")
            if kind == "fuse" and not (shutil.which("bindfs") and os.access("/dev/fuse", os.W_OK)):
                pytest.skip("it needs bindfs and /dev/fuse")
            code = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
            code += f"from test_mounts import *\nwith mounted({kind!r}): {body.__name__}.body()"
            command = [*UNSHARE, sys.executable, "-c", code]
            run_script(f"import os; os.execvp('unshare', {command!r})")

        test.body = body
        return test

    return decorate


@on_mounts()
def test_a_loop_of_checkpoints():
    for name in NAMES:
        first = TensorDict.open(name)
        for value in range(2, 6):
            kept = sample(value).save(name)  # which stays mapped during the next
            assert value_at(name) == value
        assert first.equals(sample(1)) and (kept is None or kept.equals(sample(5)))
    assert not hidden_names()


@on_mounts()
def test_a_loaded_directory_takes_writes_and_a_new_key():
    td = TensorDict.load_memmap("d")
    other = TensorDict.load_memmap("d")
    td["added"] = np.zeros(2)
    td.save("d")
    other["x"][0], td["added"][0] = 7, 8
    other.flush()
    td.flush()
    assert TensorDict.open("d")["x"][0] == 7 and TensorDict.open("d")["added"][0] == 8


@on_mounts()
def test_the_working_directory_and_the_users_files_stay():
    os.chdir("d")
    Path("config.yaml").write_text("lr: 1")
    Path("members/0/notes").write_text("mine")
    for value in (2, 3):
        sample(value).save(".")
        assert value_at(".") == value
    assert Path("config.yaml").read_text() == "lr: 1" and Path("members/0/notes").exists()


@on_mounts()
def test_a_live_file_is_made_where_there_is_none():
    td = sample(2).memmap_("live.tdict")
    os.rename("live.tdict", "renamed.tdict")
    td.flush()
    with pytest.raises(RuntimeError, match="exists"):
        sample(3).save("renamed.tdict", existsok=False)
    assert value_at("renamed.tdict") == 2 and not hidden_names()


def save_until_killed(name, seconds):
    if not (child := os.fork()):
        try:
            while True:
                for value in (2, 3):
                    sample(value)._write_file(name, "memmap" if name == "d" else "native", True)
        finally:
            os._exit(1)
    deadline = time.monotonic() + seconds
    while random.random() < 0.5 and time.monotonic() < deadline:
        value_at(name)
    time.sleep(max(deadline - time.monotonic(), 0))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL


@on_mounts()
def test_a_killed_save_leaves_the_old_or_the_new_and_the_next_clears_up():
    random.seed(1)
    for name in ("d", "a.tdict"):
        start = time.monotonic()
        sample(1).save(name)
        pace, left_something = time.monotonic() - start, False
        for _ in range(int(os.environ.get("TDICT_KILL_ROUNDS", 40))):
            save_until_killed(name, random.uniform(0, 3 * pace))
            left_something |= bool(hidden_names())
            value_at(name)
        sample(1).save(name)
        assert not hidden_names() and (left_something or name != "d")


@on_mounts("fuse")
def test_a_file_opens_while_it_is_being_saved_over():
    td = sample(1)
    td.save("a.tdict")
    with ThreadPoolExecutor(1) as saver:
        saving = saver.submit(lambda: [td.save("a.tdict") for _ in range(150)])
        while not saving.done():
            assert value_at("a.tdict") == 1
    saving.result()


@on_mounts("volume")
def test_loading_leaves_a_sparse_file_sparse():
    TensorDict({"x": np.zeros(1 << 20)}, []).save("d")
    os.truncate("d/x.memmap", 0)
    os.truncate("d/x.memmap", 8 << 20)
    td = TensorDict.load_memmap("d")
    td["y"] = np.ones(1)
    td.save("d")
    assert os.stat("d/x.memmap").st_blocks == 0


@on_mounts("volume")
def test_a_read_only_mount_is_loaded_and_not_saved_to():
    mount("-o", "remount,ro,bind", "d")
    assert TensorDict.load_memmap("d").equals(sample(1))
    with pytest.raises(OSError, match="Read-only"):
        sample(2).save("d")


@on_mounts("overlay")
def test_a_reader_of_the_lower_layer_does_not_save_over_a_writer():
    for name in ("d", "a.tdict"):
        reader, writer = TensorDict.open(name), TensorDict.load_memmap(name)
        writer["x"][0] = 7
        reader.save(name)
        writer["x"][1] = 8
        assert TensorDict.open(name)["x"].tolist() == [7, 8, 1, 1]


@on_mounts("volume")
def test_a_file_with_the_same_number_on_another_mount_is_another():
    for value, name in ((1, "one"), (3, "other")):
        os.mkdir(name)
        mount("-t", "tmpfs", "none", name)
        sample(value).save(f"{name}/a.tdict")
    TensorDict.open("one/a.tdict").save("other/a.tdict")
    assert value_at("other/a.tdict") == 1


@on_mounts("volume")
def test_a_dict_that_is_saved_through_another_mount_keeps_its_files():
    for name in ("d", "a.tdict"):
        td = TensorDict.load_memmap(name)
        td.save(f"../below/{name}")
        td["x"][0] = 7
        assert TensorDict.open(name)["x"][0] == 7
