"""A stand-in for nn.EmbeddingBag whose table may be far larger than the GPU, or than RAM."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any, Self

import torch

from pytdict import _handles
from pytdict._bag import MODES, RULES, Bag, Mode, Rule, count_bags, number_of
from pytdict._cache import Policy, RowCache, policy_number
from pytdict._classes import TensorDict
from pytdict._devices import Device, device_name, is_gpu
from pytdict._from_torch import from_torch
from pytdict._torch.leaves import LEAVES
from pytdict._torch_table import (
    Loan,
    callers_tensor,
    leaf_of,
    make_file,
    open_table,
    randomise,
)

# The library's bag is made from these, and would not follow a change.
_FIXED = frozenset(
    (
        "num_embeddings",
        "embedding_dim",
        "mode",
        "padding_idx",
        "include_last_offset",
        "max_norm",
        "scale_grad_by_freq",
    )
)


def _is_wanted(node: Any) -> bool:
    """Whether this backward pass goes to a leaf, as one for chosen `inputs` may not."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # the leaf is among the inputs of autograd.grad()
        return True


def _present_scale(given: Any) -> float:
    scale = float(given() if callable(given) else given)
    if not 0 < scale < math.inf:
        raise ValueError(f"grad_scale must be positive and finite, not {scale}")
    return scale


def _check_frequencies(frequencies: Any, rows: int) -> None:
    if len(frequencies) != rows:
        raise ValueError(f"there are {len(frequencies)} frequencies for {rows} rows")
    least = frequencies.min if hasattr(frequencies, "min") else lambda: min(frequencies)
    if rows and not least() >= 0:
        raise ValueError(f"frequencies are 0 or more, unlike {least()}")


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, weights: Any, module: Any, ids: Any, offsets: Any) -> Any:
        ctx.module, ctx.weights_layout = module, None
        if weights is not None:
            ctx.weights_layout = weights.shape, weights.dtype, weights.device
        out, ctx.lookup = module._pool(ids, offsets, weights, True)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True cannot pass an update that is fused into backward"
            )
        module, weights_gradient, scale = ctx.module, None, None
        trains, weights_learn = ctx.needs_input_grad[:2]
        if trains and module.grad_scale is not None:
            scale = _present_scale(module.grad_scale)
            gradient = gradient.float() / scale
            trains = bool(gradient.isfinite().all())
        if weights_learn:
            trains = trains and _is_wanted(ctx.next_functions[0][0])
            shape, dtype, device = ctx.weights_layout
            dtype = torch.float32 if scale else dtype
            weights_gradient = torch.empty(shape, dtype=dtype, device=device)
        ctx.lookup.backward(
            from_torch(gradient.detach() if gradient.requires_grad else gradient, False),
            None if weights_gradient is None else from_torch(weights_gradient, False),
            module._rule,
            module.lr if trains else None,
            module.eps,
        )
        if trains and module._callers_tensor is not None:
            torch.autograd.graph.increment_version(module._callers_tensor)
        if scale and weights_gradient is not None:
            weights_gradient *= scale
        return None, weights_gradient, None, None, None


class EmbeddingBag(torch.nn.Module):
    """nn.EmbeddingBag with its update, by `rule` at the rate `lr`, fused into the backward pass.

    `table` is a tensor, a dict or a path, and is not copied; a path that does not exist is made.
    With `cache_rows` or `cache_ratio` it stays on the host, and only the cache goes to the device.
    `frequencies` and `warm_up` are those of RowCache.reorder(). Modules that share a cached table
    are given its RowCache as `table`.

    The one Parameter is empty. It carries the device and requires_grad, so optimizers, clipping and
    loss scalers do not see the table. `grad_scale` is the loss scale, or a function that gives it:
    gradients are divided by it, and one that is not finite leaves the rows alone.
    """

    max_norm, scale_grad_by_freq = None, False
    _callers_tensor: Any = None  # that is the table, and may be in another graph too

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: Mode = "mean",
        sparse: bool = False,
        _weight: Any = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: Any = None,
        *,
        lr: float = 0.01,
        rule: Rule = "sgd",
        eps: float = 1e-10,
        grad_scale: float | Callable[[], float] | None = None,
        table: Any = None,
        cache_rows: int | None = None,
        cache_ratio: float | None = None,
        policy: Policy = "lfu",
        frequencies: Any = None,
        warm_up: float = 0.7,
    ) -> None:
        super().__init__()
        if max_norm is not None or scale_grad_by_freq:
            raise NotImplementedError("max_norm and scale_grad_by_freq are not supported")
        if dtype not in (None, torch.float32):
            raise TypeError(f"the table is float32, not {dtype}")
        if table is not None and _weight is not None:
            raise ValueError("give table or _weight, but not both")
        if num_embeddings < 0 or embedding_dim < 1:
            raise ValueError(f"a table cannot have shape {[num_embeddings, embedding_dim]}")
        if not lr >= 0:
            raise ValueError(f"lr must not be negative, as {lr} is")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is not one of {num_embeddings} rows")
        self._is_cached = cache_rows is not None or cache_ratio is not None
        policy_number(policy)
        if not 0 <= warm_up <= 1:
            raise ValueError(f"warm_up is a share of the cache, from 0 to 1, not {warm_up}")
        if not self._is_cached and (frequencies is not None or policy != "lfu" or warm_up != 0.7):
            raise ValueError(
                "policy, warm_up and frequencies are for a cache that the module makes; "
                "give cache_rows or cache_ratio"
            )
        if frequencies is not None:
            _check_frequencies(frequencies, num_embeddings)
        if isinstance(table, RowCache) and self._is_cached:
            raise ValueError("the table is a cache already, so give no cache_rows or cache_ratio")
        number_of("mode", mode, MODES)
        self.num_embeddings, self.embedding_dim, self.mode = num_embeddings, embedding_dim, mode
        self.norm_type, self.sparse = norm_type, sparse
        self.include_last_offset = include_last_offset
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.lr, self.eps, self._rule = lr, eps, number_of("rule", rule, RULES)
        self.grad_scale, self._dtype = grad_scale, torch.float32
        self._cache_size, self._policy = (cache_rows, cache_ratio), policy
        self._frequencies, self._warm_up = frequencies, warm_up

        given = _weight if table is None else table
        self._owns_table = given is None
        wanted = None if device is None else device_name(device)
        if given is None:
            wanted = wanted or device_name(torch.get_default_device())
            rows = self._new_table("cpu" if self._is_cached else wanted, is_gpu(wanted))
        else:
            rows = self._given_table(given)
        self._callers_tensor = callers_tensor(given, rows)
        self.anchor = torch.nn.Parameter(torch.empty(0, dtype=torch.float32, device="cpu"))
        if isinstance(given, RowCache):
            self._join(given, rows, wanted)
        else:
            self._attach(rows, wanted or rows._get_tensor("weight").device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_bag" in self.__dict__ and value != getattr(self, name):
            raise AttributeError(f"{name} is fixed; make another module over the same table")
        super().__setattr__(name, value)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: Mode = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **options: Any,
    ) -> Self:
        """Over a tensor, a dict, a path or a RowCache. A frozen file is opened read-only."""
        table = open_table(embeddings, not freeze)
        rows, dim = table._get_tensor("weight").shape
        table = embeddings if isinstance(embeddings, RowCache) else table
        usual = (max_norm, norm_type, scale_grad_by_freq, mode, sparse, None, include_last_offset)
        module = cls(rows, dim, *usual, padding_idx, table=table, **options)
        module._callers_tensor = callers_tensor(embeddings, module._table)
        module.requires_grad_(not freeze)
        return module

    def _zeros(self) -> Any:
        """A table that takes no memory, as a model for one that does."""
        zero = torch.zeros((), dtype=torch.float32, device="cpu")
        leaves = {"weight": zero.expand(self.num_embeddings, self.embedding_dim)}
        if self.rule == "adagrad":
            leaves["sum"] = zero.expand(self.num_embeddings)
        return TensorDict(leaves, [self.num_embeddings])

    def _new_table(self, device: str, serves_gpu: bool) -> Any:
        pinned = serves_gpu and device == "cpu"
        table = self._zeros().new_zeros(self.num_embeddings, device=device, pin_memory=pinned)
        randomise(leaf_of(table), self.padding_idx)
        return table

    def _given_table(self, given: Any) -> Any:
        if isinstance(given, str | os.PathLike) and not os.path.exists(given):
            make_file(given, self._zeros(), self.padding_idx)
        table = open_table(given, True)
        shape, expected = (
            list(table._get_tensor("weight").shape),
            [self.num_embeddings, self.embedding_dim],
        )
        if shape != expected:
            raise ValueError(f"the table's shape is {shape}, not {expected}")
        if self.rule == "adagrad" and "sum" not in table.keys():  # noqa: SIM118
            if isinstance(given, RowCache):
                raise KeyError("Adagrad needs a leaf 'sum' in the cache's table")
            table["sum"] = torch.zeros(shape[0], dtype=torch.float32, device=leaf_of(table).device)
        return table

    def _attach(self, table: Any, device: str) -> None:
        """Put the cache, or else the table, on `device`. A failure leaves the module as it was."""
        cache, leaf = None, table._get_tensor("weight")
        rows = table.select("weight")
        if self._is_cached:
            table = table.cpu() if leaf.on_gpu else table
            # Pinning would copy the caller's private memory, and read all of a file.
            if is_gpu(device) and rows.is_shared():
                rows.pin_memory_()
            elif is_gpu(device) and (self._owns_table or leaf.on_gpu):
                table = table.pin_memory()
            slots, ratio = self._cache_size
            cache = RowCache(table, slots, ratio=ratio, policy=self._policy, device=device)
            cache._give(LEAVES)
        elif (rows.is_shared() or rows.is_memmap()) and device != "cpu" and not leaf.read_only:
            raise RuntimeError(
                f"a copy on {device} would leave the file or shared table behind; "
                "give cache_rows or cache_ratio"
            )
        else:
            table = table.to(device)
        reorder = None if cache is None else (self._frequencies, self._warm_up)
        self._use(table, cache, Loan(table, reorder), device)

    def _join(self, cache: RowCache, table: Any, device: str | None) -> None:
        if device not in (None, cache._device):
            raise ValueError(f"the cache is on {cache._device}, not on {device}")
        self._use(table, cache, cache._loan or Loan(table, None), cache._device)
        self._is_cached = self._loan.is_tied = True

    def _use(self, table: Any, cache: RowCache | None, loan: Loan, device: str) -> None:
        self._bag = Bag(
            table if cache is None else cache,
            self.mode,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
        loan.bags.add(self._bag)
        self._callers_tensor = callers_tensor(self._callers_tensor, table)
        self._table, self.cache, self._loan = table, cache, loan
        if cache is not None:
            cache._loan = loan
        self._device = torch.device(device if is_gpu(device) else "cpu")
        self._host_tier = "ram" if device == "ram" else "cpu"  # PyTorch calls both "cpu"
        self.anchor.data = self.anchor.data.to(self._device)

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        anchor, weights = self._parameters["anchor"], per_sample_weights
        try:
            learns = anchor.requires_grad or (weights is not None and weights.requires_grad)
            if learns and torch.is_grad_enabled():
                return _Pooled.apply(anchor, weights, self, input, offsets)
            return self._pool(input, offsets, weights, False)[0]
        except AttributeError:
            for given in (input, *(it for it in (offsets, weights) if it is not None)):
                if not isinstance(given, torch.Tensor):
                    kind = type(given).__name__
                    raise TypeError(f"ids, offsets and weights are tensors, not {kind}") from None
            raise
        except RuntimeError as error:
            if "held" in str(error):
                error.args = (
                    f"{error}; a live graph holds its rows until its backward pass, "
                    "so drop earlier outputs, or evaluate under torch.no_grad()",
                )
            raise

    def _pool(self, ids: Any, offsets: Any, weights: Any, keep: bool) -> tuple[Any, Any]:
        if self._loan.needs_attention:
            self._loan.before_lookup(self.cache)
        starts = None if offsets is None else offsets.shape
        bags = count_bags(ids.shape, starts, self.include_last_offset)
        out = torch.empty(bags, self.embedding_dim, dtype=self._dtype, device=self._device)
        return out, self._bag._core.forward(
            from_torch(ids, False),
            None if offsets is None else from_torch(offsets, False),
            None if weights is None else from_torch(weights.detach(), False),
            from_torch(out, False),
            keep,
        )

    def _written_back(self) -> Any:
        self._loan.check(self.cache)
        if self.cache is not None:
            self.cache.write_back()
        return self._table

    def _lent_state(self) -> dict[str, Any]:
        self._loan.lend(self.cache)
        keys = ("weight", "sum") if self.rule == "adagrad" else ("weight",)
        return {key: self._loan.leaf(key) for key in keys}

    @property
    def rule(self) -> str:
        return RULES[self._rule]

    @property
    def table(self) -> Any:
        """A locked dict of "weight", and Adagrad's "sum". Its save() is a whole checkpoint.

        With a cache it is up to date, and may be written, until the next forward or backward pass.
        """
        self._loan.lend(self.cache)
        handles = _handles.torch_handles()
        return handles.borrowed(handles.from_handle(self._table, True), self._table._mapped_from)

    @property
    def weight(self) -> Any:
        """The memory of `table["weight"]`: no copy, and no Parameter."""
        return self._lent_state()["weight"]

    def reset_parameters(self) -> None:
        self._loan.abandon_lookups()
        state = self._lent_state()
        randomise(state.pop("weight"), self.padding_idx)
        for sums in state.values():
            sums.zero_()

    def flush(self) -> None:
        """Write back the cache, which stays warm, and wait until a file's rows are on disk."""
        self._written_back().flush()

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Self:
        """Only the output follows a dtype."""
        with torch.no_grad():
            probe = fn(torch.empty(1, dtype=self._dtype, device=self._device))
        if not probe.is_floating_point():
            raise TypeError(f"the output is of floating point, not {probe.dtype}")
        if probe.device != self._device:
            self._move(device_name(probe.device))
        elif probe.is_cpu and probe.is_shared():
            self._share_table()
        self._dtype = probe.dtype
        self.anchor.data = self.anchor.data.to(probe.dtype)
        return self

    def _move(self, device: str) -> None:
        if self._loan.is_tied:
            raise RuntimeError(f"a cache that is given as a table cannot move; make it on {device}")
        self._loan.check(self.cache)
        self._loan.abandon_lookups()
        if self.cache is not None:
            self.cache.flush()
        self._attach(self._table, device)

    def _share_table(self) -> None:
        if self._is_cached:
            raise RuntimeError("a cache serves one process, so share_memory() needs a bare table")
        if not self._table.is_memmap():
            self._loan.abandon_lookups()
            self._attach(self._written_back().copy().share_memory_(), "cpu")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: it.detach() for key, it in self._lent_state().items()})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        lists = (missing_keys, unexpected_keys, error_msgs)
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, *lists)
        shapes = {prefix + key: tuple(leaf.shape) for key, leaf in self._zeros().items()}
        unexpected_keys += [it for it in state_dict if it.startswith(prefix) and it not in shapes]
        misfits = [
            f"size mismatch for {key}: it is {given}, and the table's {shape}"
            for key, shape in shapes.items()
            if key in state_dict and (given := tuple(state_dict[key].shape)) != shape
        ]
        error_msgs += misfits
        if prefix + "weight" not in state_dict:
            missing_keys.append(prefix + "weight")
        elif not misfits:
            self._loan.abandon_lookups()
            for key, leaf in self._lent_state().items():
                values = state_dict.get(prefix + key)
                leaf.copy_(torch.zeros(()) if values is None else values.detach())

    def __copy__(self) -> Self:
        raise TypeError("two caches over one table would disagree; use copy.deepcopy()")

    def __getstate__(self) -> dict[str, Any]:
        if self._table.select("weight").is_memmap():
            raise TypeError("the table is in a file; use state_dict(), or table.save(path)")
        if self._loan.is_tied:
            raise TypeError("a copy could not share the cache; use state_dict()")
        self._written_back()
        remade = ("_bag", "cache", "_loan", "_callers_tensor")
        return {k: v for k, v in super().__getstate__().items() if k not in remade}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._owns_table = True
        self._table = _handles.kept(self._table, LEAVES)  # version 1 has a torch dict
        device = self._host_tier if self.anchor.is_cpu else device_name(self.anchor.device)
        self._attach(self._table, device)

    def extra_repr(self) -> str:
        parts = [f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode!r}"]
        if self.padding_idx is not None:
            parts.append(f"padding_idx={self.padding_idx}")
        parts.append(f"rule={self.rule!r}, lr={self.lr}")
        if self.cache is not None:
            parts.append(f"cache_rows={self.cache._slot_count}, policy={self.cache._policy!r}")
        return ", ".join(parts)
