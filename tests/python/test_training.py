import os

import numpy as np
import pytest

import backreel as br


def test_experts_learn(device):
    x, sizes = br.randn([64, 8], device=device), np.array([24, 0, 40])
    target = br.gmm(x, br.randn([3, 8, 4], device=device), sizes)
    experts = br.zeros([3, 8, 4], device=device, requires_grad=True)
    optimizer = br.AdamW([experts], lr=0.1, weight_decay=0)
    for _ in range(300):
        optimizer.zero_grad()
        br.mse_loss(br.gmm(x, experts, sizes), target).backward()
        optimizer.step()
    br.assert_close(br.gmm(x, experts, sizes), target, atol=1e-3)


def test_groups_have_their_own_options():
    a, b = (br.ones([1], requires_grad=True) for _ in range(2))
    optimizer = br.SGD([br.SGD.ParameterGroup([a], lr=0.5), br.SGD.ParameterGroup([b], lr=0.25)])
    (3 * a + 4 * b).backward()
    assert optimizer.clip_and_step(10).item() == 5
    assert (a.item(), b.item(), optimizer.group_lr(1)) == (-0.5, 0, 0.25)


def test_an_optimizer_writes_to_a_shared_array():
    array = np.ones(2)
    weight = br.from_dlpack(array).set_requires_grad()
    br.sum(weight * weight).backward()
    br.SGD([weight], lr=0.25).step()
    assert array.tolist() == [0.5, 0.5]


def test_a_checkpoint_resumes_with_the_same_bits(tmp_path, device):
    def start():
        weight = br.ones([4], device=device, requires_grad=True)
        return br.TrainingState({"weight": weight}, [br.AdamW([weight], lr=0.1)])

    def step(state):
        state.optimizers[0].zero_grad()
        br.sum(state.parameters["weight"] * br.randn([4], device=device)).backward()
        state.optimizers[0].step()
        return state.parameters["weight"]

    first, second = start(), start()
    step(first)
    first.step = 7
    first.extras["losses"] = br.tensor([1.5])
    first.metadata["note"] = "größe"
    br.save_checkpoint(tmp_path / "run.safetensors", first)
    expected = step(first)
    br.load_checkpoint(tmp_path / "run.safetensors", second)
    assert (second.step, second.extras["losses"].tolist(), second.metadata) == (7, [1.5], {"note": "größe"})
    br.assert_equal(step(second), expected)


def test_files_go_both_ways(tmp_path):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    br.save_npy(tmp_path / "a.npy", array.T, fortran_order=True)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), array.T)
    br.assert_equal(br.load_npy(str(tmp_path / "a.npy")), array.T)
    np.savez(tmp_path / "a.npz", a=array)
    br.assert_equal(br.load_npz(tmp_path / "a.npz")["a"], array)

    path = tmp_path / "a.safetensors"
    br.save_safetensors(path, {"a": array, "b": br.ones([1], dtype="bf16")}, metadata={"by": "test"})
    file = br.SafetensorsFile(path)
    assert (file.metadata()["by"], file.tensors()["b"].dtype, file.tensors()["a"].shape) == (
        "test",
        br.bf16,
        [2, 3],
    )
    br.assert_equal(br.load_safetensors(path)["a"], file.load("a"))
    into = np.zeros((2, 3))
    assert br.load_parameters(path, {"a": into}) == ["b"]
    np.testing.assert_array_equal(into, array)


def test_an_error_may_quote_a_name_that_is_not_utf8(tmp_path):
    with pytest.raises(br.Error, match="No such file"):
        br.load_npy(tmp_path / os.fsdecode(b"\xff.npy"))


def test_a_lock_lasts_for_its_block(tmp_path):
    with br.FileLock(tmp_path / "run"), pytest.raises(br.Error), br.FileLock(tmp_path / "run"):
        pass
    with br.FileLock(tmp_path / "run"):
        pass
