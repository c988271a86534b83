"""A small pretrained Llama to fine-tune: Hugging Face's SmolLM2, or a stand-in of its kind."""

from typing import Any

import torch
from torch import Tensor

from helpers.data.corpus import offline
from helpers.serving.pretrained import cached_folder, quiet_transformers

NAME = "SmolLM2-135M-Instruct"
REPOSITORY = f"HuggingFaceTB/{NAME}"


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
