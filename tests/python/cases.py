"""A small call of each differentiable op that the reference has, with options other than the defaults."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Case:
    op: str
    arguments: dict
    options: dict = field(default_factory=dict)

    @property
    def floats(self):
        return [name for name, value in self.arguments.items() if np.asarray(value).dtype.kind == "f"]


def make_cases():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape)

    def heads(count):
        return normal(1, 40, count, 8) * 0.3

    qkv = dict(q=heads(4), k=heads(2), v=heads(2))
    rwkv = dict(r=heads(2), w=-abs(heads(2)), k=heads(2), v=heads(2), a=heads(2), b=heads(2))
    experts = dict(experts=rng.integers(0, 3, (5, 2)), weights=normal(5, 2))
    packed = np.array([0, 3, 40])
    return [
        Case(
            "gmm",
            dict(a=normal(7, 4), b=normal(3, 5, 4), batch_sizes=np.array([3, 0, 4])),
            dict(trans_b=True),
        ),
        Case(
            "moe",
            dict(x=normal(5, 8), **experts, gate_up=normal(3, 12, 8), down=normal(3, 8, 6)),
            dict(activation="geglu"),
        ),
        Case("attention", qkv, dict(causal=True, scale=-0.7, window=9, cu_seqlens=packed)),
        Case("sparse_attention", dict(**qkv, indices=rng.integers(-1, 40, (1, 40, 2, 6))), dict(scale=0.7)),
        Case("rwkv7", rwkv, dict(cu_seqlens=packed, scale=0.5)),
        Case("indexer_scores", dict(q=heads(3), k=normal(1, 9, 8), weights=normal(1, 40, 3))),
        Case(
            "linear_cross_entropy",
            dict(x=normal(5, 4), weight=normal(7, 4), targets=np.array([0, 6, -100, 2, 2])),
            dict(reduction="sum"),
        ),
        Case("linear", dict(x=normal(5, 4), weight=normal(7, 4))),
        Case("rope", dict(x=heads(2), positions=np.arange(40)), dict(theta=100, interleaved=True)),
        Case("layer_norm", dict(x=normal(3, 6), gain=normal(6)), dict(eps=0.1)),
        Case("swiglu", dict(gate=normal(3, 4), up=normal(3, 4))),
    ]
