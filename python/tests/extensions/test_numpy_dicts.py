"""NumPy dicts cross into each kind of extension, and back."""

import ctypes
import re
import weakref
from pathlib import Path

import numpy as np
import pytdict
import pytest
from pytdict import TensorDict
from pytdict.extension import DictPointer, adopt, borrow, check, load_library


def ramp(rows=4):
    return TensorDict({"x": np.arange(rows, dtype=np.float32)}, [rows])


def test_it_writes_and_reads_the_dicts_own_memory(extension):
    td = ramp()
    extension.scale(td, 2)
    extension.scale(td[1:3], 10)
    assert td["x"].tolist() == [0, 20, 40, 6]
    assert extension.last(td) == 6
    assert not td.is_locked


def test_it_reads_a_read_only_file(extension, tmp_path):
    ramp().save(tmp_path / "ramp.tdict")
    assert extension.last(TensorDict.open(tmp_path / "ramp.tdict", "r")) == 3


def test_a_dict_made_in_c_is_an_ordinary_one(extension):
    td = extension.zeros(3)
    td["y"] = td["x"] + 1
    assert type(td) is TensorDict and td.to_dict(convert_tensors=True) == {
        "x": [0] * 3,
        "y": [1] * 3,
    }


@pytest.mark.parametrize("kind", ["dense", "stack", "sub-dict"])
def test_a_new_key_is_refused_and_not_lost(extension, kind):
    td = ramp()
    lent = {"dense": td, "stack": pytdict.lazy_stack([td]), "sub-dict": td._sub([2, 0])}[kind]
    with pytest.raises(RuntimeError, match="locked"):
        extension.add_key(lent)
    td["free"] = td["x"]
    assert list(td.keys()) == ["x", "free"]


def test_a_retained_dict_keeps_the_memory_and_then_lets_it_go(extension):
    array = np.ones(2, np.float32)
    alive = weakref.ref(array)
    kept = extension.keep(TensorDict({"x": array}, [2]))
    del array
    extension.scale(kept, 3)
    assert alive().tolist() == [3, 3]
    del kept
    assert alive() is None


@pytest.mark.parametrize("wrong", [None, {"x": np.ones(2)}, np.ones(2), 7, (ramp(),)])
def test_another_object_is_a_type_error(extension, wrong):
    with pytest.raises(TypeError, match=r"expected a tensordict, not|incompatible function"):
        extension.scale(wrong, 2)


def test_the_librarys_errors_become_exceptions(extension):
    with pytest.raises((ValueError, RuntimeError), match=r"\['x'\].*float64, not float32"):
        extension.scale(TensorDict({"x": np.ones(2)}, [2]), 2)
    with pytest.raises(RuntimeError, match="-1"):
        extension.zeros(-1)


def test_it_works_in_a_pools_workers(extension):
    td = ramp().share_memory_()
    with pytdict.Pool(lambda task: extension.scale(task.dicts[0], 2), td, workers=2) as pool:
        pool.run()
    assert td["x"].tolist() == [0, 2, 4, 6]


def test_pybind11_has_overloads_and_the_usual_exceptions(in_pybind11, tmp_path):
    assert (in_pybind11.kind(ramp()), in_pybind11.kind(1)) == ("dict", "int")
    assert in_pybind11.nothing() is None
    with pytest.raises(KeyError, match="x"):
        in_pybind11.last(TensorDict({}, [2]))
    ramp().save(tmp_path / "ramp.tdict")
    with pytest.raises(RuntimeError, match="read-only"):
        in_pybind11.scale(TensorDict.open(tmp_path / "ramp.tdict", "r"), 2)


def test_python_may_change_the_keys_during_a_loan(library):
    td = ramp()
    with borrow(td) as pointer:
        del td["x"]
        assert library.last(pointer) == 3


def test_strings_are_written_in_place_too(library):
    td = TensorDict({"label": ["a", "b"]}, [2])
    assert td["label"] == ["a", "b"]
    with borrow(td) as pointer:
        library.relabel(pointer, b"much longer than before")
    assert td["label"] == ["much longer than before"] * 2


def test_a_pointer_cannot_be_used_after_its_time(library):
    with borrow(ramp()) as pointer:
        with pytest.raises(ValueError, match="only borrowed"):
            adopt(pointer)
        with pytest.raises(TypeError, match="restype"):
            adopt(pointer.value)
        retained = library.tdict_retain(pointer)
    with pytest.raises(ValueError, match="NULL"):
        library.add_key(pointer)
    assert adopt(retained)["x"][3] == 3
    with pytest.raises(ValueError, match="NULL"):
        adopt(retained)


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def test_the_inline_constructors_are_symbols_too():
    tdict = load_library(pytdict.get_library())
    int64, pointer = ctypes.c_int64, ctypes.c_void_p
    scalar = struct(dtype=ctypes.c_int, value=ctypes.c_double * 2)
    term = struct(kind=ctypes.c_int, start=int64, stop=int64, step=int64, data=pointer)
    index = struct(count=ctypes.c_size_t, terms=ctypes.POINTER(term))
    key = struct(count=ctypes.c_size_t, parts=pointer, lengths=pointer)
    tdict.tdict_real.restype, tdict.tdict_term_slice.restype = scalar, term
    tdict.tdict_index.restype = tdict.tdict_fill_.restype = check
    td, odd = ramp(), DictPointer()
    with borrow(td) as whole:
        terms = ctypes.pointer(tdict.tdict_term_slice(int64(1), int64(4), int64(2)))
        tdict.tdict_index(whole, index(1, terms), ctypes.byref(odd))
        tdict.tdict_fill_(odd, key(), tdict.tdict_real(ctypes.c_double(1.5)))
    assert td["x"].tolist() == [0, 1.5, 2, 1.5] and len(adopt(odd)) == 2

    headers = "".join(path.read_text() for path in Path(pytdict.get_include()).glob("tdict/*.h"))
    inline = re.findall(r"^(?:static inline|TDICT_INLINE_) .*?(\w+)\(", headers, re.M)
    assert len(inline) >= 12 and [name for name in inline if not hasattr(tdict, name)] == []
