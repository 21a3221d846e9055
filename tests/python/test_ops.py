import numpy as np
import pytest

import backreel as br
from backreel import reference
from cases import make_cases


@pytest.mark.parametrize("case", make_cases(), ids=lambda case: case.op)
def test_an_op_and_its_gradients_match_the_reference(case, device):
    given = {
        name: br.tensor(value, device=device, requires_grad=name in case.floats)
        for name, value in case.arguments.items()
    }
    y = getattr(br, case.op)(**given, **case.options)
    expected = getattr(reference, case.op)(**case.arguments, **case.options)
    assert case.options == {} or not np.array_equal(
        first(expected), first(getattr(reference, case.op)(**without_options(case)))
    )
    br.assert_close(first(y), first(expected))

    dy = br.randn(first(y).shape, dtype=br.f64, device=device)
    first(y).backward(dy)
    upstream = [dy, None] if case.op == "rwkv7" else [dy]
    grads = getattr(reference, f"{case.op}_backward")(*upstream, **case.arguments, **case.options)
    for name in case.floats:
        br.assert_close(given[name].grad, getattr(grads, f"d{name}"))


def first(result):
    return result if isinstance(result, br.Tensor) else result[0]


def without_options(case):
    if case.op == "gmm":
        return {**case.arguments, "b": case.arguments["b"].reshape(3, 4, 5)}
    return case.arguments


def test_results_have_names_and_unpack():
    found = br.knn(np.array([512695.0]), np.array([512804.0, 512696, 512697]), 2)
    distances, indices = found
    assert (distances.tolist(), indices.tolist()) == ([[1, 4]], [[1, 2]])
    assert (len(found), found[-1].tolist(), found.distances.tolist()) == (2, [[1, 2]], [[1, 4]])
    assert repr(found).startswith("Knn(")


def test_searches_match_the_reference(device):
    x, y = br.randn([20, 3], device=device), br.randn([30, 3], device=device)
    ids = dict(batch_x=np.arange(20) // 10, batch_y=np.arange(30) // 15)
    br.assert_equal(br.nearest(x, y, **ids), reference.nearest(x, y, **ids))
    options = dict(metric=br.Metric.cosine, exclude_self=True, **ids)
    br.assert_equal(br.knn(x, y, 4, **options).indices, reference.knn(x, y, 4, **options).indices)
    br.assert_equal(
        br.KnnIndex(y, "inner_product").search(x, 2)[1], reference.knn(x, y, 2, metric="inner_product")[1]
    )
    clusters = br.kmeans(y, 3, max_iterations=2)
    br.assert_equal(clusters.assignments, reference.nearest(y, clusters.centres))
    br.assert_equal(br.topk(x, 2, dim=0, largest=False).indices, np.argsort(x.numpy(), 0)[:2])
    scores, ends = x.reshape([1, 4, 15, 1]), np.array([[0, 2, 9, 15]])
    br.assert_equal(br.topk_selector(scores, None, ends, 3), reference.topk_selector(scores, None, ends, 3))


def test_everyday_ops_match_numpy():
    x = np.random.default_rng(0).uniform(0.5, 2, (3, 4))
    index = np.array([2, 0])
    pairs = [
        (getattr(br, name)(x), getattr(np, name)(x))
        for name in ("abs", "square", "sqrt", "exp", "log", "sin", "cos", "tanh", "tril", "triu")
    ]
    pairs += [
        (br.sum(x), x.sum()),
        (br.sum(x, keepdim=True), x.sum(keepdims=True)),
        (br.mean(x, 1, True), x.mean(1, keepdims=True)),
        (br.amax(x, [0, 1]), x.max()),
        (br.amin(x, 0), x.min(0)),
        (br.logsumexp(x, -1), np.log(np.exp(x).sum(-1))),
        (br.max(x, 1).values, x.max(1)),
        (br.min(x), x.min()),
        (br.argmin(x, 0), x.argmin(0)),
        (br.argmax(x), x.argmax()),
        (br.norm(x, 0), np.linalg.norm(x, axis=0)),
        (br.cumsum(x, 1), x.cumsum(1)),
        (br.sort(x, dim=0, descending=True).values, np.sort(x, 0)[::-1]),
        (br.clamp(x, 1, 1.5), x.clip(1, 1.5)),
        (br.maximum(x, 1), np.maximum(x, 1)),
        (br.minimum(x, x * x), np.minimum(x, x * x)),
        (br.pow(2, x), 2**x),
        (br.where(x > 1, 0, x), np.where(x > 1, 0, x)),
        (br.cat([x, x], 1), np.concatenate([x, x], 1)),
        (br.stack(br.unbind(x, 1)), x.T),
        (br.split(x, [1, 2])[1], x[1:]),
        (br.index_select(x, 1, index), x[:, index]),
        (br.embedding(index, x), x[index]),
        (br.bincount(index, 4), [1, 0, 1, 0]),
        (br.addmm(x[0, :3], x, x.T), x[0, :3] + x @ x.T),
        (br.softmax(x, 0), np.exp(x) / np.exp(x).sum(0)),
        (br.mse_loss(x, x * 3, reduction="none"), 4 * x * x),
        (br.linspace(0, 1, 3), [0, 0.5, 1]),
        (br.arange(1, 8, 3), [1, 4, 7]),
    ]
    for actual, expected in pairs:
        br.assert_close(actual, np.array(expected))


def test_a_routed_layer_matches_moe(device):
    x, up, down = (br.randn(shape, dtype="f64", device=device) for shape in ([6, 4], [3, 5, 4], [3, 4, 5]))
    experts, weights = br.route(br.randn([6, 3], dtype="f64", device=device), 2, scores="sigmoid", scale=2)
    br.assert_close(br.sum(weights, 1), np.full(6, 2.0))
    routing = br.Routing(experts, 3)
    hidden = br.gmm(routing.dispatch(x), up, routing.batch_sizes(), trans_b=True, activation="squared_relu")
    y = routing.combine(br.gmm(hidden, down, routing.batch_sizes(), trans_b=True), weights, x)
    br.assert_close(y, br.moe(x, experts, weights, up, down, activation="squared_relu", residual=x))


def test_the_stages_of_rwkv7s_block():
    w, k, v, rate, first_v, share, r, gate = (br.randn([1, 3, 2, 4], dtype="f64") for _ in range(8))
    k_k, k_a, gain, bias, r_k = (br.randn([2, 4], dtype="f64") for _ in range(5))
    inputs = br.rwkv7_inputs(w, k, v, rate, k_k, k_a, v_first=first_v, v_share=share)
    br.assert_close(inputs.k, k * (1 + (br.sigmoid(rate) - 1) * k_a))
    br.assert_close(inputs.v, v + (first_v - v) * br.sigmoid(share))
    br.assert_close(inputs.a, -br.normalize(k * k_k, -1))
    expected = (br.layer_norm(w, None, eps=64e-5) * gain + bias + br.sum(r * k * r_k, -1, True) * v) * gate
    br.assert_close(br.rwkv7_output(w, r, k, v, gate, gain, bias, r_k), expected)
    x, cache = w.reshape([1, 3, 8]), br.randn([1, 8], dtype="f64")
    br.assert_close(br.token_shift_cached(x, cache=cache).y, reference.token_shift(x, cache=cache).y)
    br.assert_close(br.token_mixes(x, cache).y[0], x + cache * br.token_shift(x))
