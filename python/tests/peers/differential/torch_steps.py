"""Random lines for torch leaves: layouts and storages, autograd, and non-tensor entries."""

import tensordict
import torch

from .random_steps import DTYPES, Steps

WRITES = ["set_rows", "set_rows", "set_", "set_at_", "update_", "update_at_", "update_in_place"]
WRITES += ["fill_", "zero_", "masked_fill", "arithmetic_", "apply_", "own_rows", "from_stack"]
# What the extension has a path for.
FAST = ["get_rows", "get_rows", "get", "set", "update", "select", "exclude", "clone", "copy"]
FAST += ["stack", "cat", "unbind", "reshape", "apply", "arithmetic", "listing", "describe"]
FAST += ["construct", "pickle", "row_then", "of_two", "convert", *WRITES]
STORAGE = ["share_memory_", "memmap", "load_memmap", "lock"]
GRADIENTS = ["backward", "backward", "no_grad", "overwrite", "requires_grad_"]
NON_TENSORS = ["set_non_tensor", "get_non_tensor", "set_rows", "get_rows", "stack", "cat"]


class TorchSteps(Steps):
    """Any dict, and any operation."""

    operations = [*Steps.operations, *sorted(set(FAST) - set(Steps.operations)), "overwrite"]

    def next(self):
        try:
            return super().next()
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            # tensordict can make dicts that it cannot list.
            return "construct", None, self.fresh()

    def entry(self, key):
        try:
            return self.td.get(key)
        except (KeyError, RuntimeError, ValueError):  # under a leaf, or ragged
            return None

    def described(self, key):
        leaf = self.entry(key)
        if not isinstance(leaf, torch.Tensor):
            return None, None, ()
        return None, str(leaf.dtype).removeprefix("torch."), leaf.shape

    def leaf(self, shape, dtype=None):
        made = self.array(shape, dtype or self.pick(*DTYPES, "float16", "int8", "complex64"))
        return self.pick("{}", "{}", "{}", "{}", "transposed({})", "spaced({})").format(made)

    def leaf_like(self, key, shape, dtype):
        """Now and then, a tensor in place of a nested dict."""
        if self.described(key)[1] is None and not self.one_in(30):
            return None
        return self.leaf(shape + self.features(key), dtype or self.dtype_at(key))

    def some_write(self):
        return getattr(self, self.pick(*WRITES))()

    # Operations

    def own_rows(self):
        """The source is in the destination's memory."""
        return self.pick(
            "@.__setitem__(0, @[-1])",
            "@.__setitem__(S[:1], @[-1:])",
            "@.__setitem__(tensor([0]), @[tensor([-1])])",
            "@[0].update_(@[-1])",
            "@.update_(@.copy())",
        )

    def from_stack(self):
        dim = self.dim()
        parts = f"list(shifted(@.clone(), 1).unbind({dim}))"
        return self.pick(
            f"@.update_(lazy_stack({parts}, {dim}))",
            f"@.update(lazy_stack({parts}, {dim}), inplace=True)",
        )

    def convert(self):
        return f"@.to(xp.{self.pick('float64', 'float32', 'float16', 'bfloat16')})"

    def row_then(self):
        """Rows that nothing has looked at yet may have no leaves so far."""
        index, shape = self.rows()
        then = self.pick(
            f"[{self.key()!r}]", ".clone()", ".zero_()", ".to_dict()", "[0]", ".unlock_()",
            f".update_({self.like(shape)})", f".select({self.keys()})",
        )  # fmt: skip
        return f"@[{index}]{then}"

    def of_two(self):
        """Both dicts have a history."""
        forms = "xp.stack([@, {}])", "cat([@, {}])", "@.update_({}.clone())", "@.update({})"
        return self.pick(*forms, "@ + {}", "@.__setitem__(0, {}[0].clone())").format(
            self.pick(*self.live)
        )

    def pickle(self):
        return self.pick(f"repickled(@, {self.pick(2, 4, 5)})", "repickled(@, 4)", "deepcopy(@)")

    def load_memmap(self):
        return "TensorDict.load_memmap(saved(@), allow_pickle=True)"

    def overwrite(self):
        return f"spoils_backward(lambda: {self.some_write()})"


class DenseSteps(TorchSteps):
    """Dense dicts of tensors with no dim names, which the extension takes."""

    operations = [*FAST, *FAST, *STORAGE, "overwrite", "overwrite", "transpose", "expand"]

    def dense(self, shape, depth=0):
        return f"TensorDict({self.entries(shape, depth)}, {shape})"

    lazy = dense

    def fresh(self):
        made = self.dense(self.lengths(1, 2, 2, 1, 3))
        made = self.pick("{}", "{}", "{}", "tied({})", "{}.to('cpu')").format(made)
        storages = ".share_memory_()", ".memmap_()", ".memmap(new_path())", ".lock_()"
        return made + self.pick("", "", "", "", *storages)


class AutogradSteps(TorchSteps):
    operations = [*FAST, *GRADIENTS * 3, "sub_dict", "lazy_stack", "reduce", "where", "gather"]

    def leaf(self, shape, dtype=None):
        dtype = dtype or self.pick("float32", "float32", "float64", "int64")
        made = super().leaf(shape, dtype)
        # A parameter refuses to be written, and what is computed from one does not.
        forms = ("{}", "parameter({})", "parameter({}) * 2", "parameter({}) * 2")
        return self.pick(*forms).format(made) if "float" in dtype else made

    def fresh(self):
        shape = self.lengths(1, 2, 2, 1)
        if self.one_in(4):
            return self.lazy(shape)
        return f"TensorDict({self.entries(shape, 1)}, {shape})"

    def backward(self):
        return "backward(@)"

    def no_grad(self):
        operation = self.pick(self.some_write, self.some_write, self.get_rows, self.clone)
        return f"without_grad(lambda: {self.pick(operation, operation, self.stack)()})"

    def requires_grad_(self):
        return self.pick("@.detach()", "@.detach().float().requires_grad_()", "@.grad", "@.data")


class NonTensorSteps(TorchSteps):
    operations = [*FAST, *STORAGE, *NON_TENSORS * 3, "pickle", "memmap", "lazy_stack"]

    def non_tensor(self, shape):
        value = self.pick("'p'", "'q'", "Thing(1)", "Thing(2)")
        if shape and all(shape) and self.one_in(2):
            return f"per_row({list(shape)}, {self.pick('str', 'Thing')}, {self.pick(0, 5)})"
        return self.pick(value, f"NonTensorData({value}, batch_size={list(shape)})")

    def entries(self, shape, depth=0):
        others = super().entries(shape, depth)
        if depth and self.one_in(2):
            return others
        return f"{others[:-1]}, 's': {self.non_tensor(shape)}}}"

    def leaf_like(self, key, shape, dtype):
        if tensordict.is_non_tensor(self.entry(key)):
            return self.non_tensor(shape + list(self.td.get(key).shape[len(self.shape) :]))
        return super().leaf_like(key, shape, dtype)

    def set_non_tensor(self):
        index, shape = self.rows()
        return self.pick(
            f"@.set({self.pick('s', 'u', ('n', 's'))!r}, {self.non_tensor(self.shape)})",
            f"@.set_non_tensor({self.pick('s', 'u')!r}, {self.pick('Thing(3)', 3, None, [1, 2])})",
            f"@.set_('s', {self.non_tensor(self.shape)})",
            f"@.set_at_('s', {self.non_tensor(shape)}, {index})",
        )

    def get_non_tensor(self):
        return self.pick("@['s']", "@.get_non_tensor('s')", f"@[{self.index()}]['s']")
