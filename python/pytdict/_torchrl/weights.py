"""TorchRL's shared-memory weight updates, on boards.

The learner publishes a version and goes on. A worker looks at the version number before each use
of its policy, and copies what is new. There is no acknowledgment, so nobody waits for the dead.
"""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl import weight_update
from torchrl._utils import mark_weight_update
from torchrl.collectors import Collector, MultiCollector
from torchrl.weight_update.utils import _resolve_model

from pytdict._backend.tensors import TORCH
from pytdict._ipc import board
from pytdict._torchrl.learner import OptimizerSteps, attach

Leaves = dict[str, Tensor]

# The collector takes this lock around each call of the policy. The rest is how a worker's loop
# reaches the weights or their version number.
_USES_OF_WEIGHTS = {
    "_weight_update_lock", "rollout", "policy", "state_dict", "load_state_dict", "cascade_execute",
    "get_distant_attr",
}  # fmt: skip
# Beside the weights on a worker's own board: the version of the common board that they replace.
_REPLACES = ".replaces"
# Beside the weights on each board: how many of its versions were updates that the program sent.
_UPDATES = ".updates"
_POLLING_SECONDS = 0.05


class Board(board.Board):
    _backend = TORCH


def _leaves(weights: Any) -> Leaves:
    """The tensors under the names that state_dict() would give them."""
    if not isinstance(weights, dict | TensorDictBase):
        raise TypeError(f"weights are a module, a tensordict or a dict, not {type(weights)}")
    leaves = {}
    for key, value in weights.items():
        if isinstance(value, Tensor):
            leaves[key] = value.detach()
        elif isinstance(value, dict | TensorDictBase):
            leaves |= {f"{key}.{name}": leaf for name, leaf in _leaves(value).items()}
        else:
            raise TypeError(f"only tensors can be sent as weights, and {key!r} is not one")
    return leaves


def _on_host(leaves: Leaves) -> Leaves:
    return {name: leaf.cpu() for name, leaf in leaves.items()}


def _is_publishable(model: Any) -> bool:
    if not isinstance(model, nn.Module):
        return False
    try:
        leaves = _leaves(weight_update.WeightStrategy().extract_weights(model)).values()
    except TypeError:
        return False
    return not any(it.layout != torch.strided or it.is_quantized or it.is_nested for it in leaves)


def _ties(leaves: Leaves) -> list[list[str]]:
    """The names of each tensor that has several."""
    names: dict[Any, list[str]] = {}
    for name, it in leaves.items():
        names.setdefault((it.data_ptr(), it.dtype, it.shape, it.stride()), []).append(name)
    return [tied for tied in names.values() if len(tied) > 1]


def _publish_on(board: Any, leaves: Leaves, is_update: bool) -> None:
    updates = board.latest()[0][_UPDATES] + is_update
    board.publish(leaves | {_UPDATES: updates})


@dataclass
class _Subscription:
    """One worker's weights: the later of those for all, and those sent to it by number."""

    common: Any
    own: Any
    like: Leaves  # without data
    devices: dict[str, torch.device]
    ties: list[list[str]]

    def versions(self) -> tuple[int, int]:
        return self.common.version, self.own.version

    def latest(self) -> tuple[Leaves, int]:
        """Read-only weights, and the number of updates that led to them."""
        (common, version), (own, _) = self.common.latest(), self.own.latest()
        later = own if own[_REPLACES] >= version else common
        return {name: later[name] for name in self.like}, int(common[_UPDATES] + own[_UPDATES])

    def copy(self) -> Leaves:
        leaves = self.latest()[0]
        return {
            name: torch.empty_like(self.like[name], device=device).copy_(leaves[name])
            for name, device in self.devices.items()
        }

    def check(self, leaves: Leaves) -> None:
        if unknown := sorted(leaves.keys() - self.like.keys()):
            raise KeyError(f"the workers' model has no weights called {unknown}")
        if self.like and not leaves:
            raise ValueError("the update has no weights in it")
        for name, leaf in leaves.items():
            if leaf.shape != (shape := self.like[name].shape):
                raise ValueError(f"{name!r} has the shape {list(shape)}, not {list(leaf.shape)}")

    def completed(self, leaves: Leaves) -> Leaves:
        """A whole version, in which what is not in `leaves` stays as it is."""
        leaves = {name: leaf.to(self.like[name].dtype) for name, leaf in leaves.items()}
        for tied in self.ties:
            for given in leaves.keys() & tied:
                leaves = dict.fromkeys(tied, leaves[given]) | leaves
        return leaves if len(leaves) == len(self.like) else self.latest()[0] | leaves

    def publish_own(self, leaves: Leaves, is_update: bool) -> None:
        replaces = {_REPLACES: torch.tensor(self.common.version)}
        _publish_on(self.own, self.completed(leaves) | replaces, is_update)


def _subscriptions(model: nn.Module, devices: list[Any]) -> list[_Subscription]:
    """For workers that start with the weights of `model`, and so can share a board."""
    leaves = _leaves(weight_update.WeightStrategy().extract_weights(model))
    first = _on_host(leaves)
    like = {
        name: torch.empty(it.shape, dtype=it.dtype, device="meta") for name, it in first.items()
    }
    first[_UPDATES] = torch.tensor(0)
    common = Board(first)
    return [
        _Subscription(
            common,
            Board(first | {_REPLACES: torch.tensor(0)}),
            like,
            {name: device or leaf.device for name, leaf in leaves.items()},
            _ties(leaves),
        )
        for device in devices
    ]


class _Worker(Collector):
    """A worker's collector, which takes new weights just before it would use the old ones."""

    def __getattribute__(self, name: str) -> Any:
        if name in _USES_OF_WEIGHTS:
            for scheme in vars(self).get("_receiver_schemes", {}).values():
                if isinstance(scheme, SharedMemWeightSyncScheme):
                    scheme._catch_up()
        return super().__getattribute__(name)

    def register_scheme_receiver(self, weight_recv_schemes: Any, **options: Any) -> None:
        for scheme in weight_recv_schemes.values():
            if scheme.initialized_on_sender:  # forked, which TorchRL allows only for the policy's
                scheme.__setstate__(scheme.__getstate__())
        super().register_scheme_receiver(weight_recv_schemes, **options)


class SharedMemWeightSyncScheme(weight_update.SharedMemWeightSyncScheme):
    """Sends whole versions of a model's weights to the workers of a multi-process collector.

    No call of a worker's policy mixes two versions. One that starts after
    `update_policy_weights_()` has returned uses that version or a later one, and the update waits
    for no worker, whatever `sync` is. Until the first update, the workers follow the learner's
    tensors unasked, unless `atomic` is True. If it is False, TorchRL's own code runs, and workers
    read the learner's tensors while they change.
    """

    __module__ = "pytdict.torchrl"

    def __init__(
        self,
        strategy: str = "tensordict",
        sync: bool = True,
        per_worker_weights: bool = False,
        atomic: bool | None = None,
    ) -> None:
        super().__init__(strategy, sync, per_worker_weights, bool(atomic))
        self._given_atomic = atomic
        # The learner's model, if TorchRL's workers would read its own tensors.
        self._learner: Any = None
        self._is_following = False
        self._steps: OptimizerSteps | None = None  # while a thread follows the learner
        self._subscriptions: list[_Subscription] = []  # none if TorchRL does the work
        self._mine: _Subscription | None = None
        self._applied, self._versions = 0, (1, 1)
        self._sending = threading.Lock()  # a board refuses a second writer

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_sending": None, "_learner": None, "_steps": None}

    def _init_on_sender_impl(self, **options: Any) -> None:
        collector: Any = options.get("context")
        model_id = options.get("model_id")
        if (
            self._given_atomic is not False
            and model_id is not None
            and options.keys() <= {"context", "model_id", "ctx"}
            and isinstance(collector, MultiCollector)
            and collector.collector_class in (None, Collector, _Worker)
            and not getattr(collector, "procs", None)
        ):
            self._subscriptions = self._subscribe(collector, model_id)
        if not self._subscriptions:
            super()._init_on_sender_impl(**options)
            return
        self.model_id, self.context = model_id, collector
        collector.collector_class = _Worker
        self.atomic = True  # TorchRL then locks each call of the policy
        attach(collector, self)
        model = _resolve_model(collector, model_id)
        if self._given_atomic is None and model is not None:
            kinds = {it.device.type for it in self._leaves_of(model).values()}
            if any(device is None or {device.type} == kinds for device in collector.policy_device):
                self._learner, self._is_following = model, True

    def _subscribe(self, collector: Any, model_id: str) -> list[_Subscription]:
        model, devices = _resolve_model(collector, model_id), list(collector.policy_device)
        factories = collector.policy_factory
        if model is not None or model_id != "policy" or not all(factories):
            groups = [(model, devices)]
        elif all(factory is factories[0] for factory in factories):
            groups = [(factories[0](), devices)]
        else:
            groups = [(make(), [device]) for make, device in zip(factories, devices, strict=True)]
            self.per_worker_weights = True
        if not all(_is_publishable(model) for model, _ in groups):
            return []
        return [it for group in groups for it in _subscriptions(*group)]

    def _setup_connection_and_weights_on_sender_impl(self, **options: Any) -> None:
        if not self._subscriptions:
            super()._setup_connection_and_weights_on_sender_impl(**options)

    def send(self, weights: Any = None, worker_ids: Any = None) -> None:
        """Publish weights to all workers, or to those with these numbers or policy devices.

        `weights` is a module, a tensordict or a state dict; or a dict of those by worker number;
        or None for the collector's own model. Entries that are left out keep their values.
        """
        if not self._subscriptions:
            super().send(weights, worker_ids)
            return
        if not self.synchronized_on_sender:
            raise RuntimeError("weights can be sent only by the learner, once it has connected")
        if isinstance(weights, dict) and weights and all(type(key) is int for key in weights):
            if worker_ids is not None and set(self._workers(worker_ids)) != set(weights):
                raise ValueError(f"weights are for workers {list(weights)}, not {worker_ids}")
            updates = {worker: self._extract(weights[worker]) for worker in self._workers(weights)}
        else:
            ids = range(len(self._subscriptions)) if worker_ids is None else worker_ids
            updates = dict.fromkeys(self._workers(ids), self._extract(weights))
        for worker, leaves in updates.items():
            self._subscriptions[worker].check(leaves)
        with self._sending:
            self._stop_following()
            self._publish(updates, is_update=True)

    def _follow(self) -> None:
        """Publish the learner's changes for a program that has never sent an update."""
        with self._sending:
            if not self._is_following:
                return
            mark = self._steps and self._steps.mark()
            leaves, latest = self._extract(self._learner), self._subscriptions[-1].latest()[0]
            leaves = {name: leaves[name].to(latest[name].dtype) for name in latest.keys() & leaves}
            if all(torch.equal(it, latest[name]) for name, it in leaves.items()):
                return
            if self._steps:
                leaves = {name: it.clone() for name, it in leaves.items()}
                if mark is None or mark != self._steps.mark():
                    return
            self._publish(dict.fromkeys(range(len(self._subscriptions)), leaves), is_update=False)

    def _keep_following(self) -> None:
        """After start(), nobody asks for batches."""

        def poll() -> None:
            while self._is_following:
                time.sleep(_POLLING_SECONDS)
                self._follow()

        if self._is_following and not self._steps:
            self._steps = OptimizerSteps()
            threading.Thread(target=poll, name="pytdict-weights", daemon=True).start()

    def _stop_following(self) -> None:
        if self._steps:
            self._steps.close()
        self._is_following, self._steps = False, None

    def _restore(self, state: Any) -> None:
        """The workers have loaded a checkpoint, which no later update may undo."""
        if self.model_id != "policy":
            return
        with self._sending:
            for worker, subscription in enumerate(self._subscriptions):
                loaded = state[f"worker{worker}"]["policy_state_dict"]
                leaves = {name: it for name, it in loaded.items() if name in subscription.like}
                if any(name.startswith("__extra_state__") for name in subscription.like):
                    leaves["__extra_state__"] = loaded["_extra_state"]
                subscription.publish_own(self._extract(leaves), is_update=False)
            if self._learner is not None:
                self._learner.load_state_dict(loaded)

    def _release(self) -> None:
        with self._sending:
            self._subscriptions, self._learner = [], None
            self._stop_following()
            self.synchronized_on_sender = False

    def _workers(self, ids: Any) -> list[int]:
        """Those with these numbers, or with their policy on these devices."""
        workers: list[int] = []
        for it in [ids] if isinstance(ids, int | torch.device) else ids:
            found = [
                worker
                for worker, subscription in enumerate(self._subscriptions)
                if it == worker or it in subscription.devices.values()
            ]
            if not found:
                raise ValueError(f"Worker {it} not registered")
            workers += found
        return workers

    def _extract(self, weights: Any) -> Leaves:
        if weights is None or isinstance(weights, str):
            weights = _resolve_model(self.context, weights or self.model_id)
            if weights is None:
                raise ValueError("the collector has only a policy_factory, so pass the weights")
        return _on_host(self._leaves_of(weights))

    def _leaves_of(self, weights: Any) -> Leaves:
        is_module = isinstance(weights, nn.Module)
        return _leaves(self.strategy.extract_weights(weights) if is_module else weights)

    def _publish(self, updates: dict[int, Leaves], is_update: bool) -> None:
        first, leaves = self._subscriptions[0], updates.get(0, {})
        is_whole = len(leaves) == len(first.like)
        if is_whole and all(
            updates.get(worker) is leaves and it.common is first.common
            for worker, it in enumerate(self._subscriptions)
        ):
            _publish_on(first.common, first.completed(leaves), is_update)
        else:
            for worker, leaves in updates.items():
                self._subscriptions[worker].publish_own(leaves, is_update)

    def _setup_connection_and_weights_on_receiver_impl(
        self, *, worker_idx: int | None = None
    ) -> None:
        if not self._subscriptions:
            super()._setup_connection_and_weights_on_receiver_impl(worker_idx=worker_idx)
            return
        mine = self._subscriptions[self.worker_idx if worker_idx is None else worker_idx]
        # The model came without data, or shares it with the learner's.
        self.strategy.apply_weights(self.model, mine.copy(), inplace=False)
        self._mine = mine

    def _catch_up(self) -> None:
        if self._mine is None or self._mine.versions() == self._versions:
            return
        collector = self.context
        # TorchRL's schemes for other models come here on threads of their own.
        with vars(collector)["_weight_update_lock"]:
            versions = self._mine.versions()
            leaves, updates = self._mine.latest()
            self._drain_gpus(self._mine)
            self.strategy.apply_weights(self.model, leaves)
            self._drain_gpus(self._mine)
            mark_weight_update(self.model)
            for _ in range(updates - self._applied if self.model_id == "policy" else 0):
                collector.increment_version()
            self._applied, self._versions = updates, versions

    @staticmethod
    def _drain_gpus(subscription: _Subscription) -> None:
        """The policy may run on another stream than the copy."""
        for device in set(subscription.devices.values()):
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def receive(self, timeout: float | None = None) -> Any:
        """In a worker, apply the latest weights now, and return them. It never has to wait."""
        if self._mine is None:
            return super().receive(timeout)
        self._catch_up()
        return self.weights

    @property
    def weights(self) -> Any:
        """A copy of this worker's latest weights; in the learner, of the first worker's."""
        if not self._subscriptions:
            return super().weights
        return TensorDict((self._mine or self._subscriptions[0]).copy()).unflatten_keys(".")
