"""Two layers of SmolLM2-135M-Instruct (Hugging Face, Apache 2.0), with their real inputs.

They are cut from the model once, and kept beside the course's text, in a file of 15 MB. A machine
with no network needs only that file. `python tests/smollm_layers.py` makes it.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

FILE = (
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fp8-course/smollm-layers.pt"
)
TEXT = "The lighthouse keeper counted the ships each night, and wrote their names in a book. " * 4


def cut_layers():
    from helpers.hub import smollm

    model = hf.AutoModelForCausalLM.from_pretrained(smollm.download(), dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(smollm.download())
    ids = torch.tensor([tokenizer.encode(TEXT)])
    out = model(ids, labels=ids, output_hidden_states=True)
    saved = {"config": {key: getattr(model.config, key) for key in SHAPE}}
    saved["rotary"] = model.model.rotary_emb(out.logits, torch.arange(ids.shape[1])[None])
    for index in 11, 28:
        weights = {n: w.bfloat16() for n, w in model.model.layers[index].state_dict().items()}
        (grad,) = torch.autograd.grad(out.loss, out.hidden_states[index + 1], retain_graph=True)
        saved[index] = weights, out.hidden_states[index].detach(), grad
    FILE.parent.mkdir(parents=True, exist_ok=True)
    torch.save(saved, partial := FILE.with_suffix(f".{os.getpid()}"))
    partial.replace(FILE)  # another process of the tests may be looking for it


SHAPE = [
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "rms_norm_eps",
]


def load_layer(index, device):
    """The layer, its input, the gradient of its output, and its rotary tables."""
    if not FILE.exists():  # in a process of its own: the tests themselves stay offline
        online = os.environ | {"FP8_COURSE_OFFLINE": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
        if subprocess.run([sys.executable, __file__], env=online, capture_output=True).returncode:
            pytest.skip("SmolLM2 could not be downloaded: run python tests/smollm_layers.py")
    saved = torch.load(FILE, map_location=device)
    config = hf.LlamaConfig(**saved["config"], attn_implementation="sdpa")
    layer = hf.models.llama.modeling_llama.LlamaDecoderLayer(config, index).to(device)
    weights, x, grad = saved[index]
    layer.load_state_dict(weights)
    return layer, x, grad, saved["rotary"]


if __name__ == "__main__":
    cut_layers()
