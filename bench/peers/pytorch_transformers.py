"""A published model in transformers, with random weights. bench/ops/model.cpp has the same settings."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import transformers

from peer import Call, Case, Json

FOLLOWING_TOKENS = 128
# The weights hardly move, so the routing stays even however many steps are timed.
RATE = 1e-12
# That of backreel's random weights. It bears on the routing, so a config's own is not used.
INITIALIZER_RANGE = 0.02

SMOLLM: Json = {"model_type": "llama", "rms_norm_eps": 1e-5, "rope_theta": 1e5, "pad_token_id": 2}
GRANITE: Json = {
    "model_type": "granitemoe",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1.5e6,
    "pad_token_id": 0,
    "attention_multiplier": 1 / 64,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}


def kinds_of_experts(shape: Json) -> list[str]:
    """Those that take any number of tokens, the default first. grouped_mm needs aligned rows."""
    can_group = shape["experts"] > 1 and shape["width"] % 8 == shape["hidden"] % 8 == 0
    return ["grouped_mm", "eager"] if can_group else ["eager"]


def config_of(case: Case) -> transformers.PreTrainedConfig:
    if "config" in case:
        return transformers.AutoConfig.from_pretrained(case["config"], initializer_range=INITIALIZER_RANGE)
    shape = case["shape"]
    experts = {"num_local_experts": shape["experts"], "num_experts_per_tok": shape["choices"]}
    return transformers.AutoConfig.for_model(
        **(GRANITE | experts if shape["experts"] > 1 else SMOLLM),
        vocab_size=shape["classes"],
        hidden_size=shape["width"],
        num_hidden_layers=shape["layers"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["groups"],
        intermediate_size=shape["hidden"],
        max_position_embeddings=shape["length"] + FOLLOWING_TOKENS,
        tie_word_embeddings=True,
        initializer_range=INITIALIZER_RANGE,
    )


def new_model(case: Case, dtype: torch.dtype, device: torch.device) -> transformers.PreTrainedModel:
    config, kind = config_of(case), kinds_of_experts(case["shape"])[0]
    from_config: Callable[..., transformers.PreTrainedModel] = transformers.AutoModelForCausalLM.from_config
    with device:
        return from_config(config, dtype=dtype, attn_implementation="sdpa", experts_implementation=kind)


class Generation:
    """The model's own calls and default cache, without the rest of its generate."""

    def __init__(self, model: transformers.PreTrainedModel, tokens: torch.Tensor) -> None:
        self._model, self._tokens = model, tokens
        self.read_prompt()
        # Decoding starts again from here, since not every kind of experts can read a prompt.
        self._after_prompt = copy.deepcopy((self._cache, self._fed))

    def read_prompt(self) -> int:
        self._cache, self._fed = transformers.DynamicCache(config=self._model.config), 0
        return self._feed(self._tokens.size(1) - FOLLOWING_TOKENS)

    def prompt_cache(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's keys and values."""
        return [(layer.keys[0], layer.values[0]) for layer in self._after_prompt[0].layers]

    def decode(self) -> int:
        if self._fed == self._tokens.size(1):
            self._cache, self._fed = copy.deepcopy(self._after_prompt)
        return self._feed(1)

    def _feed(self, count: int) -> int:
        tokens = self._tokens[:, self._fed : self._fed + count]
        with torch.inference_mode():
            # By position, since releases differ in the cache's keyword.
            out = self._model(tokens, None, None, self._cache, use_cache=True, logits_to_keep=1)
        self._fed += count
        assert self._cache.get_seq_length() == self._fed
        return int(out.logits.argmax())


def generation_calls(case: Case, state: Generation, model: transformers.PreTrainedModel) -> list[Call]:
    def with_experts(kind: str) -> AbstractContextManager[object]:
        model.set_experts_implementation(kind)
        return nullcontext()

    pass_name, run = (
        ("token", state.decode) if case["variant"] == "decode" else ("forward", state.read_prompt)
    )
    if case["shape"]["experts"] == 1:
        return [Call(pass_name, "transformers", run)]
    # batched_mm copies an expert's weights for each token, so it suits decoding alone.
    kinds = kinds_of_experts(case["shape"]) + (["batched_mm"] if pass_name == "token" else [])
    return [
        Call(pass_name, f"transformers, {kind}", run, settings=partial(with_experts, kind)) for kind in kinds
    ]


def new_step(case: Case, like: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """A step on windows [batch, length + 1], which returns the loss."""
    # In 16 bits the weights stay f32, like backreel's master copies.
    model = new_model(case, torch.float32, like.device).train()
    gains = [weight for weight in model.parameters() if weight.dim() == 1]
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    groups = [{"params": gains, "weight_decay": 0}, {"params": matrices, "weight_decay": 0.1}]
    optimizer = torch.optim.AdamW(groups, lr=RATE, fused=True)

    def step(windows: torch.Tensor) -> torch.Tensor:
        tokens = windows[:, :-1]
        with torch.autocast(like.device.type, like.dtype, enabled=like.dtype != torch.float32):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
