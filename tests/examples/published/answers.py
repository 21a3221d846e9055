"""What transformers and PyTorch answer, in f32, to the questions that answers.h puts to the example.

The questions are tensors: `prompt/N`, `tokens` to generate after each, and the `stride` at which their logits
are kept; `windows` [steps, batch, length + 1] to train on, the peak `lr`, and for LoRA each adapter's start.
"""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, PreTrainedModel

Tensors = dict[str, Tensor]
# The example stacks projections that share an input, and gives each stack one adapter.
STACKS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def load(folder: Path, dtype: torch.dtype | str = torch.float32) -> PreTrainedModel:
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def generation_answers(model: PreTrainedModel, questions: Tensors) -> Tensors:
    """`greedy/N` and `logits/N`. An end-of-text token is one like any other."""
    model.generation_config.eos_token_id = None
    answers = {}
    for name, prompt in questions.items():
        if name.startswith("prompt/"):
            result = model.generate(
                prompt[None],
                attention_mask=torch.ones_like(prompt[None]),
                max_new_tokens=int(questions["tokens"]),
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
            )
            answers[name.replace("prompt", "greedy")] = result.sequences[0, len(prompt) :].clone()
            logits = torch.cat(result.logits)[:: int(questions["stride"])]
            answers[name.replace("prompt", "logits")] = logits.contiguous()
    return answers


def random_adapters(model: PreTrainedModel, rank: int) -> Tensors:
    """The A of each adapter, by the example's name for it."""
    shapes = {}
    for index, layer in enumerate(model.model.layers):
        weights = {"self_attn.qkv_proj": layer.self_attn.q_proj.weight}
        weights["self_attn.o_proj"] = layer.self_attn.o_proj.weight
        if hasattr(layer, "mlp"):
            weights["mlp.gate_up_proj"] = layer.mlp.up_proj.weight
            weights["mlp.down_proj"] = layer.mlp.down_proj.weight
        else:
            weights["block_sparse_moe.input_linear"] = layer.block_sparse_moe.experts.gate_up_proj
            weights["block_sparse_moe.output_linear"] = layer.block_sparse_moe.experts.down_proj
        for name, weight in weights.items():
            shapes[f"model.layers.{index}.{name}.lora_a"] = (*weight.shape[:-2], rank, weight.shape[-1])
    return {name: (2 * torch.rand(shape) - 1) / math.sqrt(shape[-1]) for name, shape in shapes.items()}


def adapt_linear(linear: torch.nn.Linear, a: Tensor) -> Tensor:
    b = torch.zeros(linear.out_features, len(a), requires_grad=True)
    linear.register_forward_hook(lambda _, inputs, y: y + inputs[0] @ a.T @ b.T)
    return b


def adapt_experts(experts: torch.nn.Module, gate_up_a: Tensor, down_a: Tensor) -> list[Tensor]:
    """Replaces their forward, since adding B A to the weights would take a gradient as large as those."""
    weights = [experts.gate_up_proj, experts.down_proj]
    starts = [gate_up_a, down_a]
    ends = [torch.zeros(*weight.shape[:2], down_a.shape[1], requires_grad=True) for weight in weights]

    def forward(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        parts = zip(*(tensor.unbind() for tensor in weights + starts + ends), strict=True)
        for expert, (w0, w1, a0, a1, b0, b1) in enumerate(parts):
            tokens, places = torch.where(chosen == expert)
            gate, up = (x[tokens] @ w0.T + x[tokens] @ a0.T @ b0.T).chunk(2, -1)
            hidden = functional.silu(gate) * up
            y = y.index_add(0, tokens, (hidden @ w1.T + hidden @ a1.T @ b1.T) * shares[tokens, places, None])
        return y

    experts.forward = forward
    return ends


def adapt(model: PreTrainedModel, adapters: Tensors) -> list[Tensor]:
    """Freezes the model, and returns the parameters that take its place."""
    model.requires_grad_(False)
    starts = {name.removesuffix(".lora_a"): a.clone().requires_grad_() for name, a in adapters.items()}
    parameters = list(starts.values())
    for name, a in starts.items():
        parent, child = name.rsplit(".", 1)
        module = model.get_submodule(parent)
        if child == "input_linear":
            parameters += adapt_experts(module.experts, a, starts[f"{parent}.output_linear"])
        elif child != "output_linear":
            parameters += [adapt_linear(getattr(module, part), a) for part in STACKS.get(child, [child])]
    return parameters


def training_answers(model: PreTrainedModel, questions: Tensors) -> Tensors:
    """`losses`, and the trained model's `logits` after the first window. It changes the model."""
    adapters = {name: a for name, a in questions.items() if name.endswith(".lora_a")}
    parameters = adapt(model, adapters) if adapters else list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=float(questions["lr"]), fused=True)
    steps = len(questions["windows"])
    warm_up = math.ceil(steps / 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))
    )
    losses = []
    model.train()
    for windows in questions["windows"]:
        logits = model(windows[:, :-1], use_cache=False).logits
        loss = functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        return {
            "losses": torch.stack(losses),
            "logits": model(questions["windows"][0, :1]).logits[0, -1].clone(),
        }
