"""ParallelEnv gives what SerialEnv gives."""

import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
import tensordict
import torch
from pytdict.torchrl import ParallelEnv
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl import envs
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import CatFrames, Compose, GymEnv, RewardSum, SerialEnv, StepCounter
from torchrl.modules import LSTMModule
from torchrl.testing import mocking_classes as mocks

from .environments import ENVS, Dice, Stateless, Talker, Walk, assert_same


def counted(make):
    return lambda: envs.TransformedEnv(make(), Compose(StepCounter(4), RewardSum()))


def in_doubles():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=5)
    return envs.GymWrapper(gymnasium.wrappers.DtypeObservation(env, float))


CASES = {
    "gym": (partial(GymEnv, "Pendulum-v1", max_episode_steps=5), {}),
    "gym one-hot": (partial(GymEnv, "CartPole-v1", frame_skip=3), {}),
    "gym categorical": (partial(GymEnv, "CartPole-v1", categorical_action_encoding=True), {}),
    "gym discrete observations": (partial(GymEnv, "FrozenLake-v1"), {}),
    "gym wrapper": (in_doubles, {}),
    "transformed": (counted(partial(GymEnv, "CartPole-v1", device="cpu")), {}),
    "device": (Walk, {"device": "cpu"}),
    "mapped": (Walk, {"shared_memory": False, "memmap": True}),
    "individual": (Walk, {"share_individual_td": True}),
    "no buffers": (Walk, {"use_buffers": False}),
    "keywords": (Walk, {"create_env_kwargs": [{"width": 3}] * ENVS}),
    "several tasks": ([partial(Walk, width) for width in (1, 2, 2, 3)], {}),
    "nested": (partial(mocks.NestedCountingEnv, max_steps=3), {}),
    "several dones": (partial(mocks.MultiKeyCountingEnv, max_steps=3), {}),
    "unlike agents": (partial(mocks.HeterogeneousCountingEnv, max_steps=3), {}),
    "batched": (partial(SerialEnv, 2, Walk), {}),
    "pools in workers": (partial(ParallelEnv, 2, Walk), {}),
    "stateless": (Stateless, {}),
    "batched and stateless": (partial(SerialEnv, 2, Stateless), {}),
    "non-tensor": (Talker, {}),
    "tensorclass": (mocks.EnvWithTensorClass, {}),
    "dynamic": (mocks.EnvWithDynamicSpec, {}),
}


@pytest.fixture
def compare(make):
    """Runs a program on ours and on SerialEnv, and compares the dicts that it returns."""

    def compare(program, maker=Walk, **options):
        results = []
        for kind in (ParallelEnv, SerialEnv):
            env = make(maker, kind, **options)
            env.set_seed(1)
            assert kind is SerialEnv or env._pool
            torch.manual_seed(0)
            results.append(list(program(env)))
        for pair in zip(*results, strict=True):
            assert_same(*pair)
        return results[0]

    return compare


def rollouts(env):
    yield env.rollout(14, break_when_any_done=False)
    yield env.rollout(6)


@pytest.mark.parametrize("case", CASES)
def test_rollouts(compare, case):
    results = compare(rollouts, CASES[case][0], **CASES[case][1])
    assert isinstance(results[0], tensordict.TensorDictBase)


@pytest.mark.parametrize("case", ["gym", "gym one-hot", "gym categorical", "gym wrapper"])
def test_a_plain_gym_step_makes_no_tensors(make, case, monkeypatch):
    env = make(CASES[case][0])
    monkeypatch.setattr(GymEnv.__mro__[2], "_step", None)
    assert env.rollout(2).shape == (ENVS, 2)


@pytest.mark.parametrize("case", ["gym categorical", "no buffers", "non-tensor"])
def test_partial_steps(compare, case):
    def program(env):
        yield env.rollout(30, break_when_all_done=True)

    compare(program, CASES[case][0], **CASES[case][1])


@pytest.mark.parametrize("mask", [[[True], [False], [False], [True]], [[False]] * ENVS])
def test_partial_resets(compare, mask):
    def program(env):
        td = env.step_mdp(env.rand_step(env.reset()))
        td = env.reset(td.set("_reset", torch.tensor(mask)))
        yield td.clone()
        yield env.rand_step(td)

    compare(program, counted(Walk))


def test_keywords_of_a_reset(compare):
    def program(env):
        yield env.reset(start=2.0)
        yield env.reset(list_of_kwargs=[{"start": float(it)} for it in range(ENVS)])

    assert compare(program)[1]["position"][:, 0].tolist() == [0, 1, 2, 3]


def test_a_reset_gets_non_tensor_input(compare):
    def program(env):
        yield env.reset(TensorDict(text=tensordict.NonTensorStack(*"abcd"), batch_size=[ENVS]))

    assert [text[0] for text in compare(program, Talker)[0]["text"]] == list("abcd")


def test_a_step_is_completed_as_the_environment_alone_would(make):
    class Terse(Walk):
        def _step(self, tensordict):
            result = super()._step(tensordict).exclude("terminated")
            return result.set("reward", result["reward"][0])

    result = make(Terse).rollout(5)["next"]
    assert result["terminated"][:, :, 0].tolist() == [[False, False, True]] * ENVS
    assert torch.equal(result["reward"], result["position"][..., :1])


def test_results_do_not_alias_the_buffers(make):
    env = make(Walk)
    first = env.reset()
    kept = [first, *env.step_and_maybe_reset(env.rand_action(first))]
    copies = [td.clone() for td in kept]
    env.rollout(5, break_when_any_done=False)
    for pair in zip(kept, copies, strict=True):
        assert_same(*pair)


def test_inside_a_transformed_env_and_a_collector(compare):
    def program(env):
        lstm = LSTMModule(4, 1, in_key="position", out_key="action")
        frames = CatFrames(2, dim=-1, in_keys=["position"])
        transforms = Compose(frames, RewardSum(), envs.InitTracker(), lstm.make_tensordict_primer())
        env = envs.TransformedEnv(env, transforms)
        for batch in Collector(env, lstm, frames_per_batch=8 * ENVS, total_frames=16 * ENVS):
            yield batch.clone()

    assert len(compare(program)) == 2


def test_in_the_processes_of_a_collector(make):
    def collect(kind):
        policy = TensorDictModule(torch.nn.Linear(2, 1), ["position"], ["action"])
        makers = [partial(kind, ENVS, Walk)] * 2
        collector = MultiSyncCollector(makers, policy, frames_per_batch=64, total_frames=64)
        try:
            collector.set_seed(1)
            return next(iter(collector)).exclude("collector").clone()
        finally:
            collector.shutdown()

    results, method = [], torch.multiprocessing.get_start_method()
    torch.multiprocessing.set_start_method("fork", force=True)  # spawning takes many seconds
    try:
        torch.set_num_threads(1)
        for kind in (ParallelEnv, SerialEnv):
            torch.manual_seed(0)
            results.append(collect(kind))
    finally:
        torch.multiprocessing.set_start_method(method, force=True)
    assert_same(*results)


def test_each_environment_has_its_own_global_generators(make):
    results = []
    for kind, options in [
        (envs.ParallelEnv, {"mp_start_method": "fork"}),
        (ParallelEnv, {"processes": 1}),
        (ParallelEnv, {"processes": 3}),
    ]:
        env = make(Dice, kind, **options)
        env.set_seed(1)
        results.append(env.rollout(8, break_when_any_done=False)["next", "position"])
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_an_explicit_fork_passes_on_the_global_generators(make):
    class Drawing(Walk):
        def _observe(self):
            return super()._observe().set("position", torch.rand(2) + np.random.rand())

    results = []
    for kind in envs.ParallelEnv, ParallelEnv:
        env = make(Drawing, kind, mp_start_method="fork")
        np.random.seed(0), torch.manual_seed(0)
        results.append(env.rollout(3)["next", "position"])
    assert torch.equal(*results)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("inner", [None, "cpu"])
def test_results_on_a_gpu(make, inner):
    results = []
    # SerialEnv's partial reset on a GPU fails if its environments have no device.
    for kind, device in (ParallelEnv, inner), (SerialEnv, "cpu"):
        env = make(partial(GymEnv, "CartPole-v1", device=device), kind, device="cuda")
        env.set_seed(0)
        torch.manual_seed(0)
        results.append(env.rollout(60, break_when_any_done=False))
    assert_same(*results)
    assert results[0]["next", "done"].is_cuda and results[0]["next", "done"].any()


def test_unseeded_environments_draw_different_numbers(make):
    draws = make(Dice).rollout(8, break_when_any_done=False)["next", "position"]
    assert len(draws.unique()) == draws.numel()


def test_environments_made_from_one_object_do_not_share_it(make):
    base = Walk()
    env = make(counted(lambda: base), processes=None)
    assert env.rollout(9).shape == (ENVS, 3)


def test_state_dicts(compare):
    def program(env):
        state = env.state_dict()
        state["worker2"]["gain"] = torch.tensor(5.0)
        env.load_state_dict(state)
        yield env.rollout(2)
        env.load_state_dict({"gain": torch.tensor(3.0), "unknown": 0}, strict=False)
        yield env.rollout(2)

    first, _ = compare(program)
    assert torch.equal(first["next", "reward"][2, 0], 5 * first["action"][2, 0])


def test_vec_norm_keeps_shared_statistics(make):
    creator = envs.EnvCreator(
        lambda: envs.TransformedEnv(Walk(), envs.VecNorm(["position"], decay=1))
    )
    count = creator.state_dict()["_extra_state"]["position_count"]
    env = make(creator)
    env.reset()
    before = count.item()
    env.rand_step()
    assert count.item() == before + ENVS


def test_attributes_methods_and_views(make):
    env = make(Walk, create_env_kwargs=[{"length": it} for it in (5, 6, 7, 8)])
    env.reset()
    env[1:3].rand_step()
    assert list(env.length) == [5, 6, 7, 8]
    assert list(env.steps) == [0, 1, 1, 0]
    assert env.gain.item() == [1.0] * ENVS
    assert len(set(env.pid())) == 2
    with pytest.raises(AttributeError, match="nothing"):
        env.nothing()


def test_a_method_that_changes_a_gym_env_takes_effect(make):
    env = make(CASES["gym"][0])
    env.reset()
    env.parent_channels[0].send(("__setattr__", (["wrapper_frame_skip", 5], {})))
    env.parent_channels[0].recv()
    assert env.rand_step()["next", "done"][:, 0].tolist() == [True, False, False, False]


def test_pickling_and_starting_again(compare):
    def program(env):
        env.reset()
        env.close()
        for again in (pickle.loads(pickle.dumps(env)), env):
            yield again.rollout(3)
            again.close()

    compare(program)
