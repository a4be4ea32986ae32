"""Arithmetic, reductions and expansion of NumPy dicts, where precision or shape is at stake."""

import numpy as np
import pytest
from pytdict import TensorDict, lazy_stack


def of(values, dtype):
    return TensorDict({"x": np.array(values, dtype)}, [len(values)])


@pytest.fixture(params=["float16", "bfloat16"])
def narrow(request):
    if request.param == "bfloat16":
        return np.dtype(pytest.importorskip("ml_dtypes", reason="NumPy has no bfloat16").bfloat16)
    return np.dtype(np.float16)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("float64", 1e-100, 1e100),
        ("float32", np.float64(0.1), np.float64(150.1)),
        ("uint8", -1, 300),
        ("int64", 0.5, 7),
        ("float32", 9, 3),
    ],
)
def test_clamping_is_numpys_clip(dtype, low, high):
    td = of([0, 5, 200], dtype)
    for got, bounds in [
        (td.clamp(low, high), (low, high)),
        (td.clamp(max=high), (None, high)),
        (td.clamp_min(low), (low, None)),
    ]:
        np.testing.assert_array_equal(got["x"], np.clip(td["x"], *bounds), strict=True)


def test_clamping_keeps_a_narrow_dtype(narrow):
    clamped = of([-1, 0.25, 3], narrow).clamp(0, 0.5)["x"]
    assert clamped.dtype == narrow and clamped.tolist() == [0, 0.25, 0.5]


def test_clamping_in_place_takes_a_bound_beyond_the_dtype():
    assert of([0, 200], "uint8").clamp_min_(-1).clamp_max_(300)["x"].tolist() == [0, 200]
    assert of([0], "float64").clamp_min_(1e-100)["x"].tolist() == [1e-100]
    with pytest.raises(RuntimeError, match="needs a min or a max"):
        of([0], "uint8").clamp()


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize(
    ("name", "values", "options", "right"),
    [
        ("add", [-60000, 40000], {"alpha": 2}, 20000),
        ("sub", [60000, 40000], {"alpha": 2}, -20000),
        ("add", [0, 32768], {"alpha": 2**-30}, 2**-15),
        ("addcmul", [0, 512, 512], {"value": 2**-10}, 256),
        ("addcdiv", [0, 512, 2**-10], {"value": 2**-10}, 512),
        ("lerp", [-40000, 40000, 0.25], {}, -20000),
    ],
)
def test_no_step_is_done_in_half_precision(name, suffix, values, options, right):
    first, *others = (of([value], np.float16) for value in values)
    result = getattr(first, name + suffix)(*others, **options)
    assert (result["x"].dtype, result["x"].tolist()) == (np.float16, [right])
    assert (result is first) == bool(suffix)


def test_a_fused_result_is_rounded_once(narrow):
    a, b = np.random.default_rng(0).normal(size=(2, 200)).astype(narrow)
    got = of(a, narrow).add(of(b, narrow), alpha=0.3)["x"]
    right = a.astype(np.float32) + np.float32(0.3) * b.astype(np.float32)
    assert got.dtype == narrow and got.tolist() == right.astype(narrow).tolist()
    assert of(a, narrow).add_(of(b, narrow), alpha=0.3)["x"].tolist() == got.tolist()


def test_no_step_is_done_in_a_narrower_operands_dtype():
    assert of([0], "int64").add(of([200], "uint8"), alpha=2)["x"].tolist() == [400]
    assert of([0], "int32").addcmul(*[of([100], "int8")] * 2)["x"].tolist() == [10000]
    assert of([0], "float64").add_(of([1], "float32"), alpha=0.1)["x"].tolist() == [0.1]
    assert of([200], "uint8").lerp(of([100], "uint8"), 0.25)["x"].tolist() == [175]
    assert of([1], "float16").add(of([1], "float16"), alpha=1j)["x"].tolist() == [1 + 1j]


def test_lerp_reaches_both_ends():
    start, end = of([1e8, 1], "float32"), of([1, 1e8], "float32")
    assert start.lerp(end, 1.0).equals(end) and start.lerp(end, 0).equals(start)
    assert start.lerp_(end, of([1, 0], "float32"))["x"].tolist() == [1, 1]


@pytest.mark.parametrize(
    "write",
    [
        lambda td: td.add_(td.clone(), alpha=0.5),
        lambda td: td.lerp_(5, 0.5),
        lambda td: td.clamp_min_(2.5),
        lambda td: td.pow_(-1),
        lambda td: td.pow_(-td),
    ],
)
def test_arithmetic_that_an_integer_leaf_refuses_changes_no_leaf(write):
    td = TensorDict({"real": np.full(2, 2.0), "whole": np.full(2, 2)}, [2])
    with pytest.raises((TypeError, ValueError), match="cast|negative"):
        write(td)
    assert td.to_dict(convert_tensors=True) == {"real": [2, 2], "whole": [2, 2]}


def test_reductions_of_narrow_floats_do_not_saturate(narrow):
    td = TensorDict({"x": np.ones((4096, 2), narrow)}, [4096])
    assert td.sum(0)["x"].dtype == narrow and td.sum(0)["x"].tolist() == [4096, 4096]
    assert td.mean(0)["x"].tolist() == [1, 1] and td.sum(reduce=True) == 8192
    assert of([-512, 512], narrow).std(correction=0)["x"] == 512


@pytest.mark.parametrize("stacked", [False, True])
def test_reducing_features_keeps_every_dicts_batch_dims(stacked):
    agents = TensorDict({"y": np.ones((2, 3, 4))}, [2, 3], names=["env", "agent"])
    td = TensorDict({"x": np.ones((2, 5)), "n": agents, "task": ["a", "b"]}, [2], names=["env"])
    result = (lazy_stack(td.unbind(0), stack_dim_name="env") if stacked else td).sum("feature")
    assert result["x"].tolist() == [5, 5] and result["n", "y"].tolist() == [[4] * 3] * 2
    assert result["n"].names == ["env", "agent"] and result[1]["task"] == "b"
    assert td[:0].sum("feature")["n", "y"].shape == (0, 3)


def test_reducing_features_reaches_each_member_of_a_stack():
    members = [TensorDict({"x": np.ones(2)}), TensorDict({"x": np.ones(3), "own": np.ones(4)})]
    result = lazy_stack(members).sum("feature")
    assert result["x"].tolist() == [2, 3] and result[1]["own"] == 4


def labelled():
    td = TensorDict({"x": np.zeros((2, 2)), "label": [["a", "b"], ["c", "d"]]}, [2, 2])
    return td.set_non_tensor("whole", ["p", "q"])


def test_a_reduced_element_has_the_labels_that_went_into_it():
    td = labelled()
    assert td.sum(0)[1]["label"] == td.sum(0, True)[0, 1]["label"] == ["b", "d"]
    assert td.mean(-1)[1]["label"] == td.any(1)[1]["label"] == ["c", "d"]
    assert td.sum()["label"] == td.sum((1, 0))["label"] == td["label"]
    assert td.sum(keepdim=True)[0, 0]["label"] == td["label"]
    assert td.sum(0)[1]["whole"] == ["p", "q"]
    assert TensorDict({"n": td}, [2]).sum(0)["n"][0]["label"] == ["a", "c"]


def test_labels_follow_a_new_batch_size_or_refuse_it():
    td = labelled()
    assert td.apply(lambda x: x, batch_size=[2])[1]["label"] == ["c", "d"]
    assert td.apply(lambda x: x[..., None], batch_size=[2, 2, 1])[1, 0, 0]["label"] == "c"
    with pytest.raises(RuntimeError, match="'label'.*no place in batch size"):
        td.apply(np.ravel, batch_size=[4])


def test_expand_keeps_a_dim_that_is_given_as_minus_one():
    td = TensorDict({"x": np.arange(2).reshape(2, 1)}, [2, 1])
    assert td.expand(1, -1, 3)["x"].tolist() == [[[0] * 3, [1] * 3]]
    with pytest.raises(RuntimeError, match="negative"):
        td.expand(-1, 2, 1)


@pytest.mark.parametrize("stacked", [False, True])
def test_expand_as_stretches_each_leaf_to_the_others(stacked):
    td = TensorDict({"x": np.arange(2.0)[:, None], "n": {"y": np.ones(2)}, "s": ["a", "b"]}, [2])
    nested = TensorDict({"y": np.zeros((3, 2))}, [3, 2])
    other = TensorDict({"x": np.zeros((3, 2, 4)), "n": nested}, [3, 2])
    result = (lazy_stack(td.unbind(0)) if stacked else td).expand_as(other)
    td["x"][1] = 7
    assert result.shape == (3, 2) and result["x"].tolist() == [[[0] * 4, [7] * 4]] * 3
    assert result["n", "y"].shape == (3, 2) and result[2, 1]["s"] == "b"
    assert td.expand_as(np.zeros((5, 2)))["x"].shape == (5, 2, 1)
    with pytest.raises(KeyError, match="x"):
        td.expand_as(other.exclude("x"))


def test_a_stack_refuses_a_member_of_another_batch_size():
    stack = lazy_stack([of([1, 2], "int8")])
    with pytest.raises(ValueError, match=r"batch size \[3\]"):
        stack.append(of([1, 2, 3], "int8"))
    with pytest.raises(ValueError, match=r"batch size \[3\]"):
        stack.extend([of([1, 2], "int8"), of([1, 2, 3], "int8")])
    assert stack.shape == (1, 2)


@pytest.mark.parametrize("name, operands", [("neg", 1), ("exp_", 1), ("maximum", 2), ("round", 2)])
def test_an_extra_operand_is_refused_and_not_overwritten(name, operands):
    td, extra = TensorDict({"a": np.ones(2)}, [2]), TensorDict({"a": np.full(2, -5.0)}, [2])
    with pytest.raises(TypeError, match="positional argument"):
        getattr(td, name)(*[1] * (operands - 1), extra)
    assert extra["a"].tolist() == [-5, -5]


def test_round_takes_a_number_of_decimals():
    td = TensorDict({"a": np.array([1.25, 2.5])}, [2])
    assert td.round()["a"].tolist() == [1, 2] and td.round_(decimals=1)["a"].tolist() == [1.2, 2.5]
