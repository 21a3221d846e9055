import gc
import sys

import pytest

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import backreel as br
import backreel.torch as bt
from test_dlpack import resident_bytes
from torch_cases import CASES, DIFFERENTIABLE, as_tuple, assert_same, upstream, with_gradients


class Calls(TorchDispatchMode):
    """Collects the calls of backreel's operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "backreel":
            self.seen.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_bits_of_the_tape(name, dtype, device):
    case = CASES[name]
    inputs = case.draw(device, dtype)
    leaves = [br.tensor(x.detach(), device=device, requires_grad=x.requires_grad) for x in inputs]
    results = as_tuple(case.native(*leaves))
    grads = []
    if name in DIFFERENTIABLE:
        # One pass for all results, whose gradients are then exactly `upstream`.
        terms = [br.sum(y.to(br.f64) * upstream(torch.from_dlpack(y)).double()) for y in results]
        sum(terms[1:], terms[0]).backward()
        grads = [leaf.grad for leaf in leaves if leaf.requires_grad]
    assert_same(with_gradients(case.ours, inputs), [*results, *grads])
    with torch.inference_mode():
        assert_same(as_tuple(case.ours(*inputs)), results)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_each_gradient_alone(name, device):
    case = CASES[name]
    inputs = case.draw(device, torch.float32)
    tracked = [x for x in inputs if x.requires_grad]
    for x, expected in zip(tracked, with_gradients(case.ours, inputs)[-len(tracked) :], strict=True):
        alone = [other if other is x else other.detach() for other in inputs]
        br.assert_equal(with_gradients(case.ours, alone)[-1], expected)


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name, device):
    case = CASES[name]
    with Calls() as calls:
        with_gradients(case.ours, case.draw(device, torch.bfloat16))
    assert len(calls.seen) == 1 + (name in DIFFERENTIABLE)
    for op, args in calls.seen:
        is_backward = op.name().endswith("_backward")
        fresh = [
            x.detach().requires_grad_(x.is_floating_point() and not is_backward)
            if isinstance(x, torch.Tensor)
            else x
            for x in args
        ]
        assert set(torch.library.opcheck(op, fresh).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_writes_all_of_its_outputs(name, device):
    with Calls() as calls:
        with_gradients(CASES[name].ours, CASES[name].draw(device, torch.bfloat16))
    torch.use_deterministic_algorithms(True)  # It fills new tensors with NaN.
    try:
        with torch.no_grad():
            outputs = [y for op, args in calls.seen for y in as_tuple(op(*args)) if y is not None]
    finally:
        torch.use_deterministic_algorithms(False)
    assert [y.isnan().any().item() for y in outputs] == [False] * len(outputs)


def test_one_compiled_graph_holds_every_op(device):
    inputs = [case.draw(device, torch.float32) for case in CASES.values()]

    def everything(*_tracked):
        return tuple(
            y for case, x in zip(CASES.values(), inputs, strict=True) for y in as_tuple(case.ours(*x))
        )

    def run(function):
        results = function()
        floats = [y for y in results if y.requires_grad]
        leaves = [x for given in inputs[: len(DIFFERENTIABLE)] for x in given if x.requires_grad]
        return *results, *torch.autograd.grad(floats, leaves, [upstream(y) for y in floats])

    assert_same(run(torch.compile(everything, fullgraph=True)), run(everything))


def test_a_compiled_graph_serves_other_sizes(device):
    def layer(x, experts, weights, gate_up, down):
        y = bt.token_shift(bt.moe(x, experts, weights, gate_up, down)[None]).view(1, -1, 2, 32)
        y = bt.chunk_rwkv7(y, -y.abs(), y, y, y, y)[0]
        return bt.linear_cross_entropy(
            bt.attention(y, y, y, causal=True).view(-1, 64), down[0], experts[:, 0] + 1
        )

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x, experts, weights, *matrices = CASES["moe"].draw(device, torch.float64)
    for tokens, stance in ((37, "default"), (35, "fail_on_recompile")):
        inputs = [
            t[:tokens].detach().clone().requires_grad_(t.requires_grad) for t in (x, experts, weights)
        ] + matrices
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(layer, inputs))


def test_meta_tensors_give_shapes():
    assert bt.gmm(*(torch.empty(shape, device="meta") for shape in ([6, 4], [2, 4, 5], [2]))).shape == (6, 5)


def test_only_one_result_is_used(device):
    x = torch.randn(2, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: bt.token_shift(x, output_cache=True), [x])
    assert torch.autograd.gradcheck(
        lambda x: bt.chunk_rwkv7(*[-x[None].abs()] * 6, output_final_state=True), [x]
    )


def test_empty_and_strided_inputs(device):
    a = torch.ones(0, 4, device=device, requires_grad=True)
    b = torch.ones(4, 2, 3, device=device, requires_grad=True)
    bt.gmm(a, b.permute(1, 0, 2), torch.tensor([0, 0])).sum().backward()
    assert (a.grad.shape, b.grad.abs().sum().item()) == ((0, 4), 0)
    q = torch.randn(2, 3, 5, 8, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda q: bt.attention(*[q.transpose(1, 2)[..., ::2]] * 3), [q], fast_mode=True
    )
    no_keys = bt.attention(q, q[:, :0], q[:, :0])
    assert torch.autograd.grad(no_keys.sum(), q)[0].abs().sum() == no_keys.abs().sum() == 0


def test_knn_is_torch_clusters(device):
    x = torch.tensor([[-1.0, -1], [-1, 1], [1, 1], [1, -1], [5, 5]], device=device)
    y = torch.tensor([[1.0, 0.5], [0, 0]], device=device)
    assert bt.knn(x, y, 2).tolist() == [[0, 0, 1, 1], [2, 3, 0, 1]]
    assert bt.knn(x[:1], y, 9).tolist() == [[0, 1], [0, 0]]
    ids = [torch.tensor(batch, device=device) for batch in ([0, 0, 0, 0, 1], [0, 1])]
    assert bt.knn(x, y, 2, *ids).tolist() == [[0, 0, 1], [2, 3, 4]]


def test_chunk_rwkv7_has_flas_defaults():
    x = -torch.rand(1, 3, 1, 4, dtype=torch.bfloat16)
    y, state = bt.chunk_rwkv7(*[x] * 6)
    assert state is None
    assert torch.equal(bt.chunk_rwkv7(*[x] * 6, scale=None, initial_state=x.new_zeros(1, 1, 4, 4))[0], y / 2)


def test_an_unsupported_argument_is_an_error():
    x = torch.zeros(1, 1, 1, 1)
    for option in (
        dict(chunk_size=64),
        dict(safe_gate=True),
        dict(cp_context=object()),
        dict(lower_bound=-1),
    ):
        with pytest.raises(NotImplementedError, match=next(iter(option))):
            bt.chunk_rwkv7(*[x] * 6, **option)
    with pytest.raises(NotImplementedError, match="chunk_indices"):
        bt.token_shift(x[0], chunk_indices=x)
    with pytest.raises(NotImplementedError, match="batch_size"):
        bt.knn(x[0, 0], x[0, 0], 1, batch_size=1)
    with pytest.raises(TypeError, match="head_first"):
        bt.chunk_rwkv7(*[x] * 6, head_first=True)


@pytest.mark.parametrize("name", CASES)
def test_a_wrong_rank_gets_the_librarys_error(name):
    inputs = CASES[name].draw("cpu", torch.float32)
    for wrong in (inputs[0].flatten()[0], inputs[0][None, None]):
        with pytest.raises(br.Error, match="must"):
            CASES[name].ours(wrong, *inputs[1:])


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_backward_operator_checks_what_it_is_given(name):
    with Calls() as calls:
        with_gradients(CASES[name].ours, CASES[name].draw("cpu", torch.float32))
    op, (dy, *others) = calls.seen[1]
    with pytest.raises(br.Error, match="must"), torch.no_grad():
        op(dy[None], *others)


def test_pytorch_sees_a_write_to_a_saved_tensor(device):
    a, b, sizes = CASES["gmm"].draw(device, torch.float32)
    y = bt.gmm(a, b, sizes)
    a.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_second_derivative_is_an_error():
    a, b, sizes = CASES["gmm"].draw("cpu", torch.float32)
    (da,) = torch.autograd.grad(bt.gmm(a, b, sizes).sum(), a, create_graph=True)
    with pytest.raises(br.Error, match="first-order"):
        (da.sum() + b.sum()).backward()


def test_other_gradients_that_it_lacks_are_errors():
    x = torch.ones(1, 2, 1, 8)
    with pytest.raises(br.Error, match="forward-mode"):
        torch.func.jvp(bt.token_shift, (x[0],), (x[0],))
    with pytest.raises(TypeError):
        bt.attention(x, x, x, scale=torch.ones((), requires_grad=True))
    traced = make_fx(lambda q: bt.attention(q, q, q))(x)
    with pytest.raises(br.Error, match="traced with no input that requires grad"):
        traced(x.requires_grad_()).sum().backward()


@pytest.mark.parametrize("name", ["gmm", "moe", "attention", "sparse_attention", "head_mean"])
def test_autocast_rounds_the_operands(name, device):
    case = CASES[name]
    expected = with_gradients(case.ours, case.draw(device, torch.bfloat16))
    for function in (case.ours, torch.compile(case.ours, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device, torch.bfloat16):
            y, *grads = with_gradients(function, case.draw(device, torch.float32))
        assert_same([y, *grads], [expected[0], *(grad.float() for grad in expected[1:])])


def test_backward_may_run_twice_or_after_recomputation(device):
    for name in ("moe", "head_mean"):
        inputs = CASES[name].draw(device, torch.float32)
        y = torch.utils.checkpoint.checkpoint(CASES[name].ours, *inputs, use_reentrant=False)
        direct = CASES[name].ours(*inputs)
        grads = [
            torch.autograd.grad(one.sum(), inputs[0], retain_graph=True)[0] for one in (direct, direct, y)
        ]
        assert_same(grads[1:], grads[:2])


def test_100000_calls_leak_nothing(device):
    a, b, sizes = CASES["gmm_trans_b"].draw(device, torch.float32)
    dy = torch.ones(9, 7, device=device)

    def run(rounds):
        for _ in range(rounds):
            for _ in range(3):
                y = bt.gmm(a, b, sizes, True)
            torch.autograd.grad(y, (a, b), dy)
        del y
        gc.collect()
        held = torch.cuda.memory_allocated() if device == "cuda" else 0
        return held, br.memory_stats(device).live_bytes, sys.getrefcount(a), sys.getrefcount(sizes)

    before, resident = run(2000), resident_bytes()
    assert run(25_000) == before
    assert resident_bytes() - resident < 500_000
