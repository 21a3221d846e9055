#!/usr/bin/env python3
"""Makes the tiny models beside this file, with the answers that transformers gives for them.

It needs the packages of requirements.txt. Between them the models use every setting that changes a result.
"""

import json
import shutil
from pathlib import Path

import answers
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, GraniteMoeConfig, LlamaConfig, PreTrainedConfig

HERE = Path(__file__).parent
PAD = 7
COMMON = {
    "vocab_size": 403,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": PAD,
}
# Of its four frequencies, one is kept, one blended and two are slowed.
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA = LlamaConfig(
    **COMMON,
    intermediate_size=24,
    head_dim=8,
    attention_bias=True,
    mlp_bias=True,
    rms_norm_eps=0.01,
    rope_parameters={**LLAMA3_ROPE, "rope_theta": 100.0, "original_max_position_embeddings": 40},
)
GRANITE = GraniteMoeConfig(
    **COMMON,
    intermediate_size=8,
    num_local_experts=5,
    num_experts_per_tok=2,
    tie_word_embeddings=True,
    attention_multiplier=0.3,
    embedding_multiplier=0.6,
    residual_multiplier=0.7,
    logits_scaling=0.5,
    rms_norm_eps=0.01,
    rope_parameters={"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0},
)


def save_random_model(config: PreTrainedConfig, folder: Path, max_shard_size: str) -> None:
    """Its weights are large enough that each of them matters, and are stored in bf16, as is usual."""
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=1 if "norm" in name else 0, std=0.35)
    shutil.rmtree(folder, ignore_errors=True)
    model.bfloat16().save_pretrained(folder, max_shard_size=max_shard_size)


def spell_as_published(file: Path) -> None:
    """Rewrites a config.json as transformers 4 wrote it."""
    config = json.loads(file.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope["rope_theta"]
    config["rope_scaling"] = {"type": rope["rope_type"], "factor": rope["factor"]}
    config["torch_dtype"] = config.pop("dtype")
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def save_case(file: Path, questions: answers.Tensors, answered: answers.Tensors) -> None:
    save_file(questions | {f"answer/{name}": value for name, value in answered.items()}, file)


def save_answers(folder: Path, cases: Path) -> None:
    cases.mkdir(exist_ok=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [torch.tensor(tokenizer.encode("The quick brown fox").ids), torch.tensor([5])]
    prompts.append(torch.randint(403, (150,)))
    questions = {f"prompt/{index}": prompt for index, prompt in enumerate(prompts)}
    questions |= {"tokens": torch.tensor(20), "stride": torch.tensor(19)}
    answered = answers.generation_answers(answers.load(folder), questions)
    save_case(cases / f"{folder.name}_generation.safetensors", questions, answered)
    continuation = answered["greedy/0"].tolist()
    assert COMMON["eos_token_id"] not in continuation and len(set(continuation)) > 5
    text = tokenizer.decode(continuation, skip_special_tokens=False)
    (cases / f"{folder.name}_continuation.txt").write_bytes(text.encode())

    # Few tokens, so that there is something to learn, and the pad token is often among them.
    training = {"windows": torch.randint(PAD + 5, (20, 2, 7)), "lr": torch.tensor(0.01, dtype=torch.float64)}
    for name, adapters in [("full", {}), ("lora", answers.random_adapters(answers.load(folder), rank=2))]:
        answered = answers.training_answers(answers.load(folder), training | adapters)
        save_case(cases / f"{folder.name}_{name}.safetensors", training | adapters, answered)


def main() -> None:
    torch.manual_seed(0)
    save_random_model(LLAMA, HERE / "llama", max_shard_size="25KB")
    save_random_model(GRANITE, HERE / "granite", max_shard_size="1GB")
    spell_as_published(HERE / "granite" / "config.json")
    for model, tokenizer in [("llama", "llama3.json"), ("granite", "granite.json")]:
        shutil.copyfile(HERE / "tokenizers" / tokenizer, HERE / model / "tokenizer.json")
        save_answers(HERE / model, HERE / "cases")


if __name__ == "__main__":
    main()
