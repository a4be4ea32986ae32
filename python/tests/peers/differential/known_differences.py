"""Where the NumPy dicts differ from tensordict on purpose, or it has a defect.

See docs/from-tensordict.md.
"""

import ast
import re

import numpy as np
from pytdict._dict.lazy_stacks import has_exclusive_keys

ROWS = {"get_rows", "unbind", "describe"}
INDEXED = {"get_at", "set_at_", "update_at_", "set_rows"}
REGROUPING = {"view", "reshape", "flatten", "unflatten", "expand", "squeeze", "stack", "cat"}
PIECES = {"get_rows", "describe", "unbind", "split", "chunk", "select", "exclude", "masked_select"}
COPIES = {
    "clone",
    "consolidate",
    "load_memmap",
    "memmap",
    "where",
    "get",
    "setdefault",
    "update",
    "listing",
    "copy",
    "empty",
    "masked_fill",
    "flatten_keys",
    "unflatten_keys",
    "lazy_stack",
    "arithmetic",
}

# A name, the operations (None for all), and a pattern for "our outcome / their outcome".
OUTCOMES = [
    (
        "a sub-dict's update_() skips unknown keys",
        {"update_"},
        '^ok / KeyError: .key "z" not found',
    ),
    (
        "bounds are checked against the batch size",
        INDEXED | {"get_rows", "sub_dict", "gather", "masked_select"},
        "^(IndexError: .*(too long|out of range|does not fit)|RuntimeError: index . is not in)",
    ),
    ("a bad index is reported first", INDEXED, "^IndexError: .* / (Key|Runtime)Error"),
    ("a negative step is refused", INDEXED | {"get_rows", "sub_dict"}, "^ValueError: the step"),
    ("two ellipses are refused", INDEXED, "^\\w+: an index may have only one ellipsis"),
    ("an expanded leaf is reported first", INDEXED, "^RuntimeError: .* is expanded.* / IndexError"),
    (
        "writes through arrays convert",
        INDEXED | {"update_", "set_", "set", "update", "update_in_place", "apply_"},
        "^ok / .*Index put requires",
    ),
    ("set_ makes no path", {"set_"}, r"^KeyError: .*\['[yn]'\]: no such key.* / ok"),
    (
        "a bad value is reported before a bad key",
        {"set_", "update_", "update_at_"},
        "^RuntimeError: .*(shape|batch size).* / KeyError",
    ),
    (
        "a locked dict refuses calls that change nothing",
        {"exclude", "unflatten_keys", "flatten_keys"},
        "^RuntimeError: the dict is locked.* / ok",
    ),
    (
        "a dim out of range is refused",
        {"cat", "stack", "lazy_stack", "flatten"},
        "^\\w+: dim -?\\d is out of range",
    ),
    ("flatten needs its dims in order", {"flatten"}, "^ValueError: start_dim"),
    (
        "no batch dims flatten to one row",
        {"flatten"},
        "^ok / .*(invalid args|Incompatible end_dim|must be greater)",
    ),
    (
        "no batch dims is a RuntimeError",
        {"gather", "masked_select", "get_rows", "set_rows"},
        "^RuntimeError: .*(for 0 batch dims|no batch dims)",
    ),
    (
        "stacks check their arguments as dense dicts do",
        {"split", "permute", "names", "where", "masked_fill"},
        "^\\w+: .*(do not add up|not a permutation|"
        "two dims are named|condition of shape|mask of shape).* / "
        "(ok|ValueError: zip|IndexError: list)",
    ),
    (
        "a wrong shape is a RuntimeError on stacks too",
        INDEXED | {"update", "update_", "update_in_place"},
        "^RuntimeError: .* / ValueError: (zip|cannot update stacked)",
    ),
    ("squeeze() can drop every dim", {"squeeze"}, r"^ok / TypeError: view\(\) received"),
    (
        "sub-dicts have every shape operation",
        None,
        "^(ok|ValueError: .*) / RuntimeError: Cannot call `\\w+` on a _SubTensorDict",
    ),
    (
        "moved leaves stay where they are",
        {"memmap", "share_memory_"},
        "^RuntimeError: .*(others may be using it|shared dict cannot move|copy_existing).* / ok",
    ),
    (
        "moving a sub-dict moves its parent",
        {"memmap", "share_memory_"},
        "^ok / RuntimeError: (Converting|Casting) a sub-tensordict",
    ),
    (
        "a partly shared stack is not shared",
        {"storage"},
        "^ok / RuntimeError: tensordicts \\w+ status mismatch",
    ),
    ("the device is where the leaves are", None, "^ok / RuntimeError: [dD]evices differ"),
    (
        "dim names are not compared",
        None,
        "^ok / RuntimeError: (refine_names|Names of a subtensordict)",
    ),
    (
        "a sub-dict has its parent's dim names",
        {"names"},
        "^RuntimeError: a sub-dict has its parent's|^ValueError: .* / .*Names of a subtensordict",
    ),
    (
        "colliding keys are refused",
        {"unflatten_keys"},
        "^KeyError: .*two entries would get this key",
    ),
    (
        "no renaming into or out of a nested stack",
        {"rename_key_"},
        "^RuntimeError: .*seen through a lazy stack",
    ),
    (
        "a member of a locked stack cannot be changed",
        {"share_memory_", "memmap", "names", "lock"},
        "^RuntimeError: the dict is part of a locked dict.* / ok",
    ),
    (
        "a sub-dict pins its parent's batch size",
        {"batch_size", "members"},
        "^RuntimeError: .*depends on (this|the) batch size",
    ),
    (
        "a plain dict's numbers are compared with stacks too",
        {"compare"},
        "^ok / .*(batch dimension mismatch|The size of tensor)",
    ),
    (
        "a nested dict's longer batch size is not lost",
        {"update", "set_rows", "update_at_"},
        "^ok / .*(Incompatible dim|number of sizes provided)",
    ),
    (
        "joined dicts need the same keys, stacks too",
        {"cat", "stack"},
        "^\\w+: .*only some of the dicts have this key.* / ok",
    ),
    (
        "one number can fill an expanded leaf",
        {"set_rows", "fill_"},
        "^ok / .*more than one element of the written-to",
    ),
    ("keys_to_update is applied first", {"update_"}, "^ok / ValueError: cannot update stacked"),
    (
        "stacks have every shape and key operation",
        {"view", "squeeze", "flatten_keys", "unflatten_keys"},
        "^ok / .*(`view` on a lazy|when there are exclusive keys)",
    ),
    (
        "gather and where take no rows",
        {"gather", "where"},
        "^ok / .*(an empty index|with no values)",
    ),
    (
        "a sub-dict cannot replace its keys",
        {"unflatten_keys", "flatten_keys", "select"},
        "^RuntimeError: a sub-dict cannot do this in place",
    ),
    (
        "the lock is reported first",
        {"flatten_keys", "remove", "set"},
        "^RuntimeError: .*the dict is locked.* / (Key|Index)Error",
    ),
    (
        "of two faults in joined dicts, the other may be reported",
        {"cat", "stack"},
        "join batch sizes.* / KeyError|only some of the dicts.* / .*devices differ",
    ),
    (
        "a missing key is a KeyError",
        INDEXED,
        "^KeyError: .* / (AttributeError|.*Index put requires)",
    ),
    (
        "a leaf must fit its nested dict, in a stack too",
        {"rename_key_", "set", "set_", "setdefault"},
        "^RuntimeError: .*does not start with the batch size.* / "
        "(ok|ValueError: zip|IndexError: Dimension)",
    ),
    (
        "a nested batch size starts with its parent's",
        {"batch_size"},
        "^RuntimeError: .*does not start with the parent's.* / ok",
    ),
    (
        "batch sizes are compared even with no leaves",
        {"cat", "stack", "where", "update", "update_", "update_at_", "update_in_place"},
        "^RuntimeError: .*(conflicts with batch size|join batch sizes|write batch size|"
        "condition of shape).* / ok",
    ),
    ("memmap() always copies", {"memmap"}, "^ok / .*already has a file associated"),
    (
        "a sub-dict's update() is in place",
        {"update"},
        "^ok / RuntimeError: Cannot modify locked|^RuntimeError: .*cannot write shape.* / ok",
    ),
    (
        "a stack refuses unknown keys as a dense dict does",
        {"update_at_"},
        "^KeyError: .*destination has no such key.* / ok",
    ),
]


def _is_composite(step):
    """Whether the dict is or holds a lazy stack or a sub-dict."""
    return bool(re.search("Lazy|_Sub", str(step.before)))


def _is_rows_of_a_stack(td):
    """Whether tensordict's sub-dict picks them by a 2-D array."""
    return hasattr(getattr(td, "_source", None), "tensordicts") and "[[" in str(td.idx)


def _is_rows_of_a_ragged_stack(td):
    return hasattr(td, "_source") and td._source._has_exclusive_keys


def _is_of_an_uneven_stack(td):
    return has_exclusive_keys(td if td._parent() is None else td._parent())


def _by_arrays(step):
    """Whether the index has a 2-D array, or several arrays with that of a sub-dict."""
    arrays = len(re.findall(r"[ (\[]\[-?\d", step.line)) + ("_Sub" in step.before["class"])
    return "tensor([[" in step.line or arrays > 1


def _differs_by_empty_dicts(step):
    if step.operation != "arithmetic" and "strict=False" not in step.line:
        return False
    counts_differ = step.differs_in(lambda side, td: None)
    return counts_differ and step.has_same_contents()


def _fills_nested_dict(step):
    key, _ = ast.literal_eval(step.line.partition("fill_")[2])
    return hasattr(step.td.get(key), "batch_size")


def _names_a_dict_and_its_key(line):
    listed = re.search(r"(?:select\(|keys_to_update=\[)(.*['\)])(?=, \w+=|\]\)$|\)$)", line)
    keys = ast.literal_eval(f"[{listed[1]}]") if listed else []
    paths = sorted((key,) if isinstance(key, str) else key for key in keys)
    return len(set(paths)) == 2 and paths[1][: len(paths[0])] == paths[0]


def _is_of_another_dict(step, path):
    return path[0] == "live" and len(path) > 1 and not step.line.startswith(f"{path[1]}.")


def _left_to_the_model(step):
    """Steps in which tensordict may do anything, so that only dense_model.py checks ours."""
    operation, line = step.operation, step.line
    if operation in INDEXED and re.search(r"\.\.\., [^)]", line):
        return "an ellipsis spans batch dims only"
    if operation == "sub_dict" and re.search(r"tensordict\((\[|range)", line):
        return "a sub-dict takes a list as an index array"
    if operation == "fill_" and "_Sub" in str(step.before) and _fills_nested_dict(step):
        return "fill_ of a nested dict goes through an index array"
    through_stack = hasattr(getattr(step.theirs.live.get(step.name), "_source", None), "stack_dim")
    if through_stack and all(path[0] == "live" and "z" in path for path, *_ in step.found):
        return "a sub-dict writes a key that only some members have"
    if operation not in INDEXED - {"get_at"}:
        return None
    by_array = re.search(r"tensor\(\[|[ (]\[-?\d[^]]*\][,)](?! ')|'bool', \d+\)[,)]|range", line)
    if _is_rows_of_a_stack(step.theirs.live[step.name]) or (
        by_array and "Lazy" in str(step.before)
    ):
        return "a write through an array on a stack goes into the members"
    return None


def _whole_step(step):
    operation, line = step.operation, step.line
    outcomes = f"{step.ours.outcome()} / {step.theirs.outcome()}"
    for name, operations, pattern in OUTCOMES:
        if (operations is None or operation in operations) and re.search(pattern, outcomes):
            return name
    if step.ours.error and step.ours.seen.get("error") == step.theirs.seen.get("error"):
        return "a failed call has changed nothing"  # which numpy_lockstep.py checks
    if step.is_as_modelled and (name := _left_to_the_model(step)):
        return name
    if operation == "text" and "device=cpu" in str(step.theirs.result):
        return "the device is where the leaves are"
    if operation == "storage" and not step.theirs.error:
        pairs = zip(step.ours.result, step.theirs.result, strict=True)
        if step.td.is_empty() or all(ours or not theirs for ours, theirs in pairs):
            return "is_shared() and is_memmap() say where the leaves are"
    if operation == "consolidate" and step.theirs.seen.get("is"):
        return "consolidate() always copies"
    if operation == "flatten" and not step.before["batch_size"]:
        return "no batch dims flatten to one row"
    if operation in ("select", "update_") and _names_a_dict_and_its_key(line):
        return "selecting a dict and a key within it keeps the whole dict"
    if operation == "compare" and re.search(r"to_dict|: 1}$", line) and "Lazy" in str(step.before):
        return "a nested dict's longer batch size is not lost"
    if operation == "from_dict" and "auto" in line and "'keys': []" in str(step.before):
        return "an empty nested dict does not shorten a batch size"
    if "Not all dim names match" in step.theirs.seen.get("unreadable", ""):
        return "the members of a stack may differ in dim names"
    if operation == "rename_key_" and re.search(r"_\(\(?('\w'(, '\w')*)\)?, \(\1,", line):
        return "renaming n to (n, x) moves it there"
    no_rows = operation == "get_rows" and not step.ours.error and not step.ours.result.numel()
    if (operation == "sub_dict" or no_rows) and _is_of_an_uneven_stack(step.td):
        return "a sub-dict has the keys of the members that it picks, or of the first"
    by_number = operation == "set_rows" and "TensorDict" not in line
    if (operation == "gather" or by_number) and has_exclusive_keys(step.td):
        return "keys that only some members have are not passed over"
    if operation == "load_memmap" and "_Sub" in step.before["class"]:
        return "a sub-dict is saved as its own rows"
    if operation == "squeeze" and "()" in line and "Lazy" in str(step.before.get("entries")):
        return "a nested dict's longer batch size is not lost"
    if operation in REGROUPING | PIECES | COPIES and (_is_composite(step) or "lazy_stack" in line):
        places = [path[0] for path, *_ in step.found if path[-1] != "class"]
        if set(places) <= {"result", "is"} and step.has_same_contents():
            return "results from stacks and sub-dicts may be of another class"
    return None


def _one_place(step, path, ours, theirs):
    operation, last = step.operation, path[-1]
    if last == "locked" and operation in ROWS and path[0] == "result" and ours:
        return "views of a locked dict are locked"
    if last == "locked" and operation in ("select", "exclude", "masked_select") and theirs:
        return "select() and exclude() share no nested dict"
    if (
        last == "locked"
        and operation == "arithmetic"
        and ("* array" in step.line or step.td.is_empty())
        and ours
    ):
        return "arithmetic always passes the lock on"
    if last == "locked" and operation in ("flatten", "reshape", "unflatten") and theirs:
        return "a copy is unlocked"
    if _differs_by_empty_dicts(step):
        return "empty nested dicts stay in arithmetic, and select() makes none"
    if operation in ("flatten_keys", "select") and _is_of_another_dict(step, path):
        return "in place, select() and flatten_keys() leave the old nested dicts whole"
    if (
        last == "names"
        and operation == "names"
        and not any(theirs)
        and _is_of_another_dict(step, path)
    ):
        return "a sub-dict has its parent's dim names"
    if _is_of_another_dict(step, path) and _is_rows_of_a_ragged_stack(step.theirs.live[path[1]]):
        return "a sub-dict has the keys of the members that it picks, or of the first"
    if last == "class" and operation == "remove" and ours == "_SubTensorDict":
        return "results from stacks and sub-dicts may be of another class"
    if last == "order" and operation == "rename_key_":
        return "a renamed key goes last, even over another"
    if last == "order" and operation == "load_memmap":
        return "loading keeps the order of the keys"
    keeps_names = last == "names" and path[0] == "result" and operation in _KEEPING_NAMES
    if keeps_names and all(name in (None, mine) for mine, name in zip(ours, theirs, strict=False)):
        return "dims that stay keep their names"
    if last == "names" and operation in ("set", "update", "apply", "apply_") and any(theirs):
        return "a dict takes no dim names from its entries"
    if last == "names" and operation in ("get_rows", "sub_dict") and _by_arrays(step):
        return "the dims made by a 2-D index array, or by several, have no names"
    return None


_KEEPING_NAMES = {
    "compare",
    "truth",
    "clone",
    "contiguous",
    "flatten",
    "gather",
    "masked_select",
    "stack",
    "squeeze",
    "sub_dict",
    "view",
    "reshape",
    "listing",
    "get",
    "reduce",
}


def _row_major(side, td):
    values = [] if hasattr(td, "tensordicts") else td.values()
    return [np.asarray(leaf).flags.c_contiguous for leaf in values if hasattr(leaf, "itemsize")]


def later_difference(step):
    """The name of what would make equal results behave differently in later steps, or None."""
    operation = step.operation
    if operation in _COPYING and step.differs_in(_row_major):
        return "copies are row-major"
    if operation in _DERIVING and step.differs_in(lambda side, td: side.holds(td)):
        return "views have nested dicts and members of their own"
    if operation == "rename_key_" and "Lazy" in str(step.before) and "((" in step.line:
        return "renaming within a nested stack copies no leaf"
    if operation == "memmap" and ".memmap_(" not in step.line and step.td.is_memmap():
        return "memmap() always copies"
    if step.line.endswith(".memmap_()") and len(step.ours.live) > 1:
        return "leaves that are in a file stay there"
    if ".memmap_(" in step.line and step.before["locked"]:
        return "a locked dict caches no results, which go stale"
    if (
        operation in ("from_dict", "construct")
        and "to_dict" in step.line
        and "_Sub" in str(step.before)
    ):
        return "what tensordict copies out of a stack or sub-dict may be a view, and the reverse"
    if operation == "sub_dict" and has_exclusive_keys(step.td):
        return "a sub-dict has the keys of the members that it picks, or of the first"
    if operation in _VIEWS_OR_COPIES and _is_composite(step):
        return "what tensordict copies out of a stack or sub-dict may be a view, and the reverse"
    holds_stack = "Lazy" in str(step.before.get("entries")) if step.before else False
    if operation == "get_rows" and holds_stack and re.search(r"[ (\[]\[-?\d|range", step.line):
        return "an index array copies nested stacks too"
    by_mask = operation == "masked_select" or "'bool'" in step.line
    if (
        operation in ("get_rows", "masked_select")
        and "Lazy" in str(step.before)
        and (by_mask or _by_arrays(step))
    ):
        return "on a stack, a mask copies and index arrays that reach the stack dim do not"
    return None


_COPYING = COPIES | {
    "share_memory_",
    "stack",
    "cat",
    "get_rows",
    "gather",
    "masked_fill",
    "masked_select",
    "arithmetic",
    "compare",
    "apply",
    "reduce",
    "truth",
    "contiguous",
}
_VIEWS_OR_COPIES = {
    "expand",
    "contiguous",
    "apply",
    "flatten_keys",
    "reshape",
    "flatten",
    "unflatten",
}
_DERIVING = (
    REGROUPING
    | PIECES
    | {
        "permute",
        "transpose",
        "unsqueeze",
        "arithmetic",
        "unflatten_keys",
        "flatten_keys",
        "contiguous",
        "where",
    }
)


def known_difference(step):
    """The name of what explains all that differs after a step, or None."""
    if name := _whole_step(step):
        return name
    names = [_one_place(step, *place) for place in step.found]
    return names[0] if all(names) else None
