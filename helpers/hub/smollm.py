"""A small pretrained Llama to fine-tune: Hugging Face's SmolLM2, or a stand-in of its kind."""

from __future__ import annotations

import atexit
import shutil
import tempfile
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from helpers.data.corpus import offline
from helpers.hub import cached_folder, fetch, quiet_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NAME = "SmolLM2-135M-Instruct"
REPOSITORY = f"HuggingFaceTB/{NAME}"


def locate() -> tuple[str, str]:
    """A folder for `from_pretrained`, and its model's name. If it is not SmolLM2, this says so."""
    instead = "A tiny untrained Llama stands in. It has no outliers, and its answers are noise."
    if found := fetch(NAME, download, instead):
        return found, NAME
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    with quiet_transformers() as transformers:
        tokenizer = transformers.ByT5Tokenizer()  # a token is a byte, so it needs no files
        special = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
        shape = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4}
        heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), **shape | heads | special)
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)  # as SmolLM2 is
        tokenizer.save_pretrained(folder)
    return folder, "the stand-in Llama"


def download(repository: str = REPOSITORY) -> str:
    """The folder of a model in Hugging Face's cache. SmolLM2's download is 270 MB, once."""
    from huggingface_hub import snapshot_download

    if offline():
        return cached_folder(repository)
    with quiet_transformers():
        return snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def sequences(tokenizer: PreTrainedTokenizerBase, text: Tensor, length: int) -> Tensor:
    """A text's bytes, such as `data.train`, as token ids [sequences, length]."""
    ids = tokenizer.encode(text.numpy().tobytes().decode(errors="ignore"), verbose=False)
    return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
