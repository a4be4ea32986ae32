"""What importing pytdict.torch gives, refuses, and leaves alone."""

import importlib

import pytdict
import pytdict.torch
import pytest
import tensordict
import torch
from processes import finish, run_script, start_script
from pytdict.torch import LazyStackedTensorDict, TensorDict


def test_it_has_every_public_name_of_pytdict_and_of_tensordict():
    public = {name for name in dir(tensordict) if name[0] != "_"} | set(tensordict.__all__)
    for name in public | {*pytdict.__all__, *pytdict.torch.__all__}:
        assert name[0] == "_" or hasattr(pytdict.torch, name), name
    assert set(pytdict.__all__) <= set(pytdict.torch.__all__) <= set(dir(pytdict.torch))


@pytest.mark.parametrize("name", ["nn", "nn.distributions", "utils", "base", "prototype"])
def test_submodules_import(name):
    theirs = importlib.import_module(f"tensordict.{name}")
    assert importlib.import_module(f"pytdict.torch.{name}") is theirs


def test_isinstance_takes_the_branch_that_it_took_before_the_import_changed():
    theirs = tensordict.TensorDict(a=torch.ones(2))
    assert isinstance(theirs, TensorDict) and not isinstance(theirs, LazyStackedTensorDict)
    assert isinstance(tensordict.lazy_stack([theirs, theirs]), LazyStackedTensorDict)
    assert isinstance(TensorDict(), tensordict.TensorDict)

    class Mine(TensorDict):
        pass

    assert not isinstance(TensorDict(), Mine) and isinstance(Mine(), TensorDict)


def test_functions_that_make_dicts_give_ours():
    td = TensorDict(a=torch.ones(2), batch_size=[2])
    made = [
        pytdict.torch.from_dict({"a": torch.ones(2)}),
        pytdict.torch.from_module(torch.nn.Linear(1, 1)),
        pytdict.torch.merge_tensordicts(td, td),
        pytdict.torch.pad(td, [0, 1]),
        pytdict.torch.pad_sequence([td, td]),
        pytdict.torch.stack([td, td]),
    ]
    assert {type(it) for it in made} == {TensorDict}


def test_nothing_of_pytorch_or_tensordict_is_replaced():
    run_script("""
        import tensordict, torch
        classes = torch.UntypedStorage, torch.Tensor, *tensordict.TensorDict.__mro__
        before = [dict(vars(cls)) for cls in classes]
        import pytdict.torch
        pytdict.torch.TensorDict(a=torch.ones(1)).share_memory_()
        for cls, names in zip(classes, before):
            for name in names:
                assert vars(cls)[name] is names[name], name
    """)


@pytest.mark.parametrize(
    "torch_version, tensordict_version, message",
    [
        ("2.10.1+cpu", "0.15.0", "needs torch 2.11 or newer, and this is 2.10.1+cpu"),
        ("2.11.0", "0.14.2", "needs tensordict 0.15 or 0.16, and this is 0.14.2"),
        ("3.0.0a0", "0.17.0", "needs tensordict 0.15 or 0.16, and this is 0.17.0"),
        ("2.11.0", None, "needs tensordict: pip install 'pytdict[torch]'"),
    ],
)
def test_an_unsupported_version_is_named(torch_version, tensordict_version, message):
    code = f"""
        import sys, types
        for name, version in ("torch", {torch_version!r}), ("tensordict", {tensordict_version!r}):
            sys.modules[name] = version and types.SimpleNamespace(__version__=version)
        import pytdict.torch
    """
    status, _, errors = finish(start_script(code))
    assert status == 1 and message in errors
