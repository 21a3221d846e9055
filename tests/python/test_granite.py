import copy
import types

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

import backreel.torch as bt


def experts_forward(self, x, experts, weights):
    return bt.moe(x, experts, weights, self.gate_up_proj, self.down_proj)


def test_transformers_granite_keeps_its_logits_and_gradients(device):
    torch.manual_seed(0)
    config = transformers.GraniteMoeConfig(
        vocab_size=99, hidden_size=64, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4,
        num_local_experts=8, num_experts_per_tok=3, initializer_range=0.2,
    )  # fmt: skip
    original = transformers.GraniteMoeForCausalLM(config).to(device)
    ported = copy.deepcopy(original)
    for layer in ported.model.layers:
        layer.block_sparse_moe.experts.forward = types.MethodType(
            experts_forward, layer.block_sparse_moe.experts
        )
    tokens = torch.randint(99, (2, 20), device=device)

    def step(model):
        output = model(tokens, labels=tokens)
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))

    torch.testing.assert_close(step(ported), step(original), rtol=1e-4, atol=1e-4)
