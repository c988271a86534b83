"""A small pretrained Llama to fine-tune: Hugging Face's SmolLM2, or a stand-in of its kind."""

from typing import Any

import torch
from torch import Tensor

from helpers.data.corpus import offline
from helpers.serving.pretrained import cached_folder, fetch, quiet_transformers

NAME = "SmolLM2-135M-Instruct"
REPOSITORY = f"HuggingFaceTB/{NAME}"


def load() -> tuple[Any, Any, str]:
    """SmolLM2, its tokenizer and its name. Where it cannot be had, this says so."""
    instead = "A tiny untrained Llama stands in. It has no outliers, and its answers are noise."
    if found := fetch(NAME, download, instead):
        return found[0], found[1], NAME
    with quiet_transformers() as transformers:
        tokenizer = transformers.ByT5Tokenizer()  # a token is a byte, so it needs no files
        special = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
        shape = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4}
        heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), **shape | heads | special)
        return transformers.LlamaForCausalLM(config).eval(), tokenizer, "the stand-in Llama"


def download() -> tuple[Any, Any]:
    """SmolLM2 in FP32 on the CPU, and its tokenizer. The download is 270 MB, once."""
    with quiet_transformers() as transformers:
        source = cached_folder(REPOSITORY) if offline() else REPOSITORY
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(source)


def sequences(tokenizer: Any, text: Tensor, length: int) -> Tensor:
    """A text's bytes, such as `data.train`, as token ids [sequences, length]."""
    ids = tokenizer.encode(text.numpy().tobytes().decode(errors="ignore"), verbose=False)
    return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
