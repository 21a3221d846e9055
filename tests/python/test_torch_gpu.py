"""backreel.torch on PyTorch's streams, in its CUDA graphs and in its memory."""

import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

import backreel as br
import backreel.torch as bt
from torch_cases import CASES, assert_same, with_gradients

pytestmark = pytest.mark.usefixtures("gpu")


def refill(inputs, fresh):
    for x, values in zip(inputs, fresh, strict=True):
        x.detach().copy_(values.detach())


@pytest.mark.parametrize("name", CASES)
def test_it_runs_on_the_current_stream(name):
    case = CASES[name]
    fresh = case.draw("cuda", torch.bfloat16, seed=1)
    expected = with_gradients(case.ours, fresh)
    torch.cuda.synchronize()
    with torch.cuda.Stream():
        inputs = case.draw("cuda", torch.bfloat16)
        torch.cuda._sleep(20_000_000)
        refill(inputs, fresh)
        actual = [x.clone() for x in with_gradients(case.ours, inputs)]
        assert_same(actual, expected)


def test_streams_run_side_by_side():
    # Each kernel leaves most of the GPU free, and takes its tiles from a counter.
    a, b = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ([512, 8192], [2, 8192, 512])
    )
    sizes = torch.tensor([200, 312])
    expected = bt.gmm(a, b, sizes)
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream() for _ in range(4)], []
    for stream in streams * 50:
        with stream:
            results.append(bt.gmm(a, b, sizes))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected) for y in results)


@pytest.mark.parametrize("name", CASES)
def test_a_cuda_graph_replays_it(name):
    case = CASES[name]
    inputs = case.draw("cuda", torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = with_gradients(case.ours, inputs)
    for seed in (1, 2):
        fresh = case.draw("cuda", torch.bfloat16, seed)
        expected = with_gradients(case.ours, fresh)
        refill(inputs, fresh)
        graph.replay()
        assert_same(results, expected)


def test_the_very_first_call_may_be_captured():
    code = """
import torch, backreel.torch as bt
x = torch.zeros(64, 64, device="cuda", dtype=torch.bfloat16)
targets = x[0].long()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    loss = bt.linear_cross_entropy(x, x, targets)
graph.replay()
print(round(loss.exp().item()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "64\n"


def test_a_graph_refuses_what_it_could_not_replay():
    a, b, sizes = CASES["gmm"].draw("cuda", torch.bfloat16, tracked=False)
    on_cpu = sizes.cpu()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        bt.gmm(a, b, sizes)
        with pytest.raises(br.Error, match="must be on the GPU"):
            bt.gmm(a, b, on_cpu)
        with pytest.raises(br.Error, match="backreel's own stream"):
            br.gmm(a, b, sizes)


def test_compiled_cuda_graphs():
    case = CASES["moe"]
    compiled = torch.compile(lambda *x: case.ours(*x) * 2, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):
        inputs = case.draw("cuda", torch.bfloat16, seed)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(with_gradients(compiled, inputs), with_gradients(lambda *x: case.ours(*x) * 2, inputs))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


def test_all_memory_is_pytorchs():
    br.empty_cache("cuda")
    br.reset_peak_memory("cuda")
    before = br.memory_stats("cuda")
    for case in CASES.values():
        with_gradients(case.ours, case.draw("cuda", torch.bfloat16))
    after = br.memory_stats("cuda")
    assert (after.peak_bytes, after.cached_bytes) == (before.peak_bytes, 0)


def test_either_cache_gives_way_to_the_other():
    torch.cuda.empty_cache()
    floats = torch.cuda.mem_get_info()[0] // 6  # Two thirds of what is free.
    torch.empty(floats, device="cuda")
    br.empty([floats], device="cuda")
    assert br.memory_stats("cuda").cached_bytes >= 4 * floats > torch.cuda.memory_reserved()
    scores = torch.zeros(1, floats >> 20, 1, 1, device="cuda")
    assert bt.topk_selector(scores, None, None, 1 << 20)[0, -1, 0, :2].tolist() == [0, -1]
    torch.cuda.empty_cache()


def test_running_out_of_memory_is_pytorchs_error():
    x = torch.zeros(1 << 20, 8, device="cuda")
    experts = torch.zeros(1 << 20, 1, device="cuda", dtype=torch.int32)
    wide = torch.zeros(1, 1 << 20, 8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        bt.moe(x, experts, x[:, :1], wide, wide.mT, activation="squared_relu")
    assert bt.token_shift(x[None]).abs().sum().item() == 0


def test_a_bad_index_is_raised_by_a_later_call():
    a, b, sizes = CASES["gmm"].draw("cuda", torch.bfloat16, tracked=False)
    for later in (lambda: bt.gmm(a, b, sizes), lambda: br.synchronize("cuda")):
        bt.gmm(a, b, sizes + 1)
        torch.cuda.synchronize()
        with pytest.raises(br.Error, match="gmm: batch_sizes must add up to the 150 rows"):
            later()
        later()
