"""Shared and mapped dicts, boards and buffers through multiprocessing."""

import multiprocessing
import multiprocessing.resource_tracker
import os
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from processes import PATIENCE, descriptor_count, numbered, run_script, wait_until
from pytdict import Board, ReplayBuffer, TensorDict, lazy_stack

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def grid():
    entries = {"x": np.zeros((4, 2)), "next": {"y": np.zeros((4, 2, 3), np.int32)}, "note": "n"}
    return TensorDict(entries, [4, 2], names=["row", None])


BACKINGS = {
    "shared": lambda path: grid().share_memory_(),
    "nameless": lambda path: grid().memmap_(),
    "file": lambda path: grid().memmap_(path.with_suffix(".tdict")),
    "directory": lambda path: grid().memmap_(path),
}
VIEWS = {
    "whole": lambda td: td,
    "row": lambda td: td[1],
    "slice": lambda td: td[1::2],
    "permuted": lambda td: td.permute(1, 0),
    "nested": lambda td: td["next"],
    "selected": lambda td: td.select("next"),
    "sub-dict": lambda td: td._get_sub_tensordict(np.array([3, 0])),
    "stack": lambda td: lazy_stack([td[2], td[0]]),
}


def every_view(folder):
    folder.mkdir()
    return {
        (backing, view): take(make(folder / f"{backing}-{view}"))
        for backing, make in BACKINGS.items()
        for view, take in VIEWS.items()
    }


def key_in(td):
    return "y" if "y" in td else ("next", "y")


def add_one(views):
    for td in views.values():
        td.set_(key_in(td), td[key_in(td)] + 1)


def assert_all_are(views, value):
    assert [name for name, td in views.items() if (td[key_in(td)] != value).any()] == []


def outline(td):
    keys = list(td.keys(True))
    return type(td), td.batch_size, td.names, keys, td.is_locked, td.is_shared(), td.is_memmap()


def partner(arguments, pipe, inbox, outbox, folder):
    for views, board, buffer in (arguments, pipe.recv(), inbox.get(timeout=PATIENCE)):
        add_one(views)
        board.publish(numbered())
        buffer.extend(numbered())
    outlines = {name: outline(td) for name, td in views.items()}
    made_here = every_view(folder), Board(numbered()), ReplayBuffer(numbered(), 8)
    pipe.send((outlines, made_here))
    outbox.put(made_here)
    pipe.recv()
    assert_all_are(made_here[0], 2)
    assert (made_here[1].version, len(made_here[2])) == (3, 8)


def receive(pipe):
    assert pipe.poll(PATIENCE)
    return pipe.recv()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_everything_aliases_by_argument_pipe_and_queue_both_ways(method, tmp_path):
    context = multiprocessing.get_context(method)
    sent = every_view(tmp_path / "ours"), Board(numbered()), ReplayBuffer(numbered(), 16)
    (ours, theirs), inbox, outbox = context.Pipe(), context.Queue(), context.Queue()
    arguments = (sent, theirs, inbox, outbox, tmp_path / "theirs")
    child = context.Process(target=partner, args=arguments, daemon=True)
    child.start()
    theirs.close()
    ours.send(sent)
    inbox.put(sent)
    outlines, by_pipe = receive(ours)
    assert outlines == {name: outline(td) for name, td in sent[0].items()}
    assert_all_are(sent[0], 3)
    assert (sent[1].version, len(sent[2])) == (4, 12)
    for views, board, buffer in (by_pipe, outbox.get(timeout=PATIENCE)):
        add_one(views)
        board.publish(numbered())
        buffer.extend(numbered())
    ours.send("check")
    child.join(PATIENCE)
    assert child.exitcode == 0


def write_everywhere(first, second, stack, version):
    first["x"][1] = 5
    assert second["x"][0].tolist() == [5, 5]
    stack.fill_("y", 1)
    assert version["x"].tolist() == [0, 1, 2, 3] and not version["x"].flags.writeable


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_two_views_of_one_dict_and_hundreds_of_segments_as_arguments(method):
    td, board = grid().share_memory_(), Board(numbered())
    stack = lazy_stack([numbered().share_memory_() for _ in range(260)])
    arguments = (td[:2], td[1:], stack, board.latest()[0])
    child = multiprocessing.get_context(method).Process(target=write_everywhere, args=arguments)
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0
    assert td["x"].sum() == 10 and stack["y"].all()


def sent(value):
    return ForkingPickler.loads(ForkingPickler.dumps(value))


def test_metadata_goes_with_a_handle(tmp_path):
    grid().save(tmp_path / "a.tdict", metadata={"by": "me"})
    opened = TensorDict.open(tmp_path / "a.tdict")
    for td in opened, opened[1:], opened.clone().share_memory_():
        sent(td).save(tmp_path / "b.tdict")
        assert TensorDict.read_metadata(tmp_path / "b.tdict") == {"by": "me"}


def test_a_handle_is_small_and_a_private_dict_goes_by_value():
    td = TensorDict({"x": np.zeros(100_000)}, [100_000])
    sent(td)["x"][0] = 1
    assert td["x"][0] == 0
    message = ForkingPickler.dumps(td.share_memory_())
    assert len(message) < 2000
    ForkingPickler.loads(message)["x"][0] = 1
    assert td["x"][0] == 1


def test_in_a_mixed_dict_only_the_shared_leaves_alias():
    td = TensorDict({"shared": numbered().share_memory_(), "own": np.zeros(4)}, [4])
    sent(td).fill_("own", 1).fill_(("shared", "y"), 1)
    assert td["shared", "y"].all() and not td["own"].any()


def test_access_and_the_saved_path_are_kept(tmp_path):
    path = tmp_path / "td.tdict"
    assert sent(numbered().memmap_(path)).saved_path == path
    assert not sent(TensorDict.open(path))["x"].flags.writeable
    private = TensorDict.open(path, "c").fill_("y", 3)
    assert sent(private)["y"].tolist() == [3] * 4


def test_a_board_version_stays_whole_on_its_way():
    board = Board(numbered())
    message = ForkingPickler.dumps(board.latest()[0])
    for _ in range(3):
        board.publish(numbered().fill_("x", 9))
    version = ForkingPickler.loads(message)
    for _ in range(3):
        board.publish(numbered().fill_("x", 9))
    assert version["x"].tolist() == [0, 1, 2, 3]


def from_a_sender_that_has_ended(make):
    ours, theirs = FORK.Pipe()
    child = FORK.Process(target=lambda: theirs.send(make()))
    child.start()
    child.join(PATIENCE)
    return receive(ours)


def test_a_sender_may_end_first_if_the_memory_is_mapped_here_or_has_a_path(tmp_path):
    td = grid().share_memory_()
    from_a_sender_that_has_ended(lambda: td[1]).fill_("x", 1)
    assert td["x"].sum() == 2
    for path in (tmp_path / "td.tdict", tmp_path / "td"):
        from_a_sender_that_has_ended(lambda path=path: grid().memmap_(path)).fill_("x", 1)
        assert TensorDict.open(path)["x"].all()


@pytest.mark.parametrize("make", [TensorDict.share_memory_, TensorDict.memmap_, Board])
def test_otherwise_the_error_names_the_sender(make):
    with pytest.raises(FileNotFoundError, match="sender"):
        from_a_sender_that_has_ended(lambda: make(numbered()))


def test_no_descriptor_is_left(tmp_path):
    def exchange(folder):
        board = Board(numbered())
        things = [every_view(folder), board, board.latest()[0], ReplayBuffer(numbered(), 4)]
        assert len(sent(things)) == 4
        child = multiprocessing.get_context("spawn").Process(target=len, args=(things,))
        child.start()
        child.join(PATIENCE)
        assert child.exitcode == 0
        child.close()

    sent(numbered().share_memory_())  # starts multiprocessing's own helpers
    multiprocessing.resource_tracker.ensure_running()
    before = descriptor_count()
    exchange(tmp_path / "views")
    wait_until(lambda: descriptor_count() <= before)
    assert str(tmp_path) not in open_paths()


def open_paths():
    return "".join(os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))


def test_a_named_segment_goes_with_its_maker_though_the_dict_is_never_released():
    name = f"pytdict-test-{os.getpid()}-kept"
    run_script(f"""
        import ctypes, pytdict
        td = pytdict.TensorDict(x=1).share_memory_({name!r})
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(td))
    """)
    assert not os.path.exists(f"/dev/shm/{name}")
