"""`forecast`: the memory and the time of a training step, from a model's shape alone.

The bytes are counted from what each way of training keeps. The rates are fitted to the H100's
recorded Llama benchmark. docs/results.md gives the errors on shapes that were not in that fit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from helpers.errors import SettingError, at_least, one_of
from helpers.llama.training_graphs import is_short
from helpers.serving.costs import CARDS, MOST_CONTEXT, Gpu, get_gpu
from helpers.serving.shapes import Shape

if TYPE_CHECKING:
    from torch import nn
    from transformers import PretrainedConfig

T4 = Gpu(15, 0.32, {"bf16": 65})  # it has no BF16, so that rate is FP16's
MOST_BATCH, MOST_RANK = 10**6, 10**5
CHUNK = 4096  # tokens whose logits are held at once
# The share of the data sheet's peak that each kind of kernel reaches.
REACHED = {"bf16": 0.72, "fp8": 0.69, "attention": 0.31, "memory": 0.8}
# What an optimizer's step costs, in bytes moved for each weight. The keys are a weight's bytes.
OPTIMIZER_TRAFFIC = {4: 28, 2: 18, "lean": 20}
LORA_LAUNCHES = 1.32  # adapters make Python's time for a layer this much longer
REPLAY_MS = 2.2  # Python's time for a fused layer that replays from CUDA graphs, under Trainer
NO_TOWER = ", without the vision tower"


@dataclass(frozen=True)
class Way:
    # Bytes that a layer saves for each token, from four widths: the model's, all query heads',
    # all key heads', and the MLP's.
    saved: Callable[[int, int, int, int], int]
    copies: Callable[[int], int]  # bytes kept for backward for each weight, from a weight's bytes
    traffic: tuple[float, float]  # bytes moved besides the matmuls: per output, per weight byte
    adapter_traffic: float  # and for each output again, with LoRA
    launch_ms: float  # Python's time for one layer


BF16 = Way(
    saved=lambda width, q, k, mlp: 8 * width + 4 * q + 4 * k + 6 * mlp,
    copies=lambda size: 2 if size == 4 else 0,
    traffic=(13.6, 2.2),
    adapter_traffic=13,
    launch_ms=2.9,
)
WAYS = {
    "bf16": BF16,
    "bf16-lean": BF16,
    "fp8-te": Way(
        saved=lambda width, q, k, mlp: 6 * width + 6 * q + 6 * k + 5 * mlp,
        copies=lambda size: 2,
        traffic=(22.2, 4.4),
        adapter_traffic=0,
        launch_ms=5.7,
    ),
    "fp8-torchao": Way(
        saved=lambda width, q, k, mlp: 4 * width + 4 * q + 4 * k + 4 * mlp,
        copies=lambda size: 0,
        traffic=(27.6, 3.8),
        adapter_traffic=13,
        launch_ms=4.8,
    ),
    "fp8-fused": Way(
        saved=lambda width, q, k, mlp: 2 * width + 4 * q + 4 * k + 2 * mlp,
        copies=lambda size: 0,
        traffic=(16, 3),
        adapter_traffic=7,
        launch_ms=3.7,  # an upper bound, from a LoRA step of 3,072 tokens that kept the GPU busy
    ),
}
WAYS["fp8-fused-lean"] = WAYS["fp8-fused"]


@dataclass(frozen=True)
class Step:
    """One training step. The defaults are for a full fine-tune with FP32 master weights."""

    shape: Shape
    tokens: int
    context: int
    weight_bytes: int = 4
    trained: float = 1.0  # the share of the blocks' weights that train
    reached: float = 1.0  # the share of the blocks that the backward pass goes through
    tables_train: bool = True  # the embedding and the head
    adapter_weights: int = 0
    checkpointing: bool = False
    store_frozen: bool = False  # for the fused ways, as in `convert`
    fp8_head_grads: bool = True  # likewise: unless keep_head=True
    masters: bool = False  # whether 16-bit weights that train get FP32 masters, except when lean

    def ways(self, gpu: Gpu) -> list[str]:
        """Those that can train this model on this GPU."""
        fp8, known = "fp8" in gpu.tflops, self.shape.fusable
        possible = {
            "fp8": fp8 and self.shape.convertible,
            "fused": known,
            "te": known and self.trained == 1 and not self.checkpointing,
            "lean": fp8 and self.trained == 1 and self.weight_bytes == 2,
        }
        return [way for way in WAYS if all(possible.get(word, True) for word in way.split("-"))]

    def bytes_a_weight(self, name: str) -> int:
        return 4 if self.masters and self.trained and "lean" not in name else self.weight_bytes

    @property
    def tables(self) -> int:
        return self.shape.table_weights * (1 if self.shape.tied else 2)

    @property
    def trained_weights(self) -> float:
        return self.trained * self.shape.block_weights + self.tables_train * self.tables

    @property
    def widths(self) -> tuple[int, int, int, int]:
        shape = self.shape
        return shape.width, shape.heads * shape.head, shape.kv_heads * shape.head, shape.mlp

    def memory(self, name: str) -> dict[str, float]:
        """Bytes at the step's peak, which comes at the start of backward or at its end."""
        shape, size = self.shape, self.bytes_a_weight(name)
        fused, lean = "fused" in name, "lean" in name
        way = BF16 if self.adapter_weights and not fused else WAYS[name]  # adapters keep inputs
        stored = (1 - self.trained) * shape.block_weights * (fused and self.store_frozen)
        state = {
            "weights": size * (shape.block_weights + self.tables - stored) + stored,
            "optimizer state": (2.03 if lean else 2 * size) * self.trained_weights,
            "adapters": 12 * self.adapter_weights,  # in FP32, with their two moments
        }
        mlp = shape.mlp
        layer = self.tokens * way.saved(*self.widths)
        layer += way.copies(size) * shape.block_weights // shape.layers
        kept = 2 * self.tokens * shape.width if self.checkpointing else layer
        in_layer = 6 * self.tokens * mlp + layer * self.checkpointing
        # The head has a BF16 copy, an FP8 one, its gradient, and one chunk's part of that.
        chunks = self.tokens > CHUNK or fused
        head = 2 * (size == 4) + fused + 2 * self.tables_train * (1 + chunks)
        in_loss = 2 * min(self.tokens, CHUNK) * shape.vocabulary + head * shape.table_weights
        start = {
            "saved for backward": kept * shape.layers * self.reached,
            "scratch": max(in_loss, in_layer + size * shape.table_weights * self.tables_train),
        }
        gradients = size * self.trained_weights * (not lean) + 4 * self.adapter_weights
        last = layer + 6 * self.tokens * mlp - size * shape.table_weights * (not shape.tied)
        end = {"gradients": gradients, "scratch": max(last, 0)}
        return state | max(start, end, key=lambda parts: sum(parts.values()))

    def milliseconds(self, name: str, gpu: Gpu) -> dict[str, float]:
        """The GPU's time for each kind of work, and the time that it then waits for Python."""
        shape, way, lora = self.shape, WAYS[name], bool(self.adapter_weights)
        flops = {kind: REACHED[kind] * t * 1e9 for kind, t in gpu.tflops.items() if kind in REACHED}
        forward = 1 + self.checkpointing * self.reached
        passes = (forward + 2 * self.reached) / 3  # of an ordinary forward and backward pass

        blocks = (forward + self.reached + self.trained) * shape.block_weights
        head_grads = flops["fp8" if "fused" in name and self.fp8_head_grads else "bf16"]
        head = shape.table_weights * (1 / flops["bf16"] + (1 + self.tables_train) / head_grads)
        attention = (2 * forward + 5 * self.reached) * self.context * shape.heads * shape.head
        outputs = self.tokens * sum(outputs * count for _, outputs, count in shape.matrices)
        moved = (way.traffic[0] + lora * way.adapter_traffic) * outputs
        moved += way.traffic[1] * self.bytes_a_weight(name) * shape.block_weights
        layer_weights = (shape.block_weights + self.adapter_weights) // shape.layers
        if replays := "fused" in name and is_short(self.tokens, layer_weights):
            # Each pass copies its input, its output and the saved tensors: a read and a write.
            moved += 4 * self.tokens * shape.layers * (4 * shape.width + way.saved(*self.widths))
        moved = passes * moved + 8 * self.tokens * shape.vocabulary
        optimizer = OPTIMIZER_TRAFFIC["lean" if "lean" in name else self.bytes_a_weight(name)]
        bandwidth = REACHED["memory"] * gpu.tb_per_s * 1e9
        attention_flops = REACHED["attention"] * gpu.tflops["bf16"] * 1e9
        parts = {
            "matmuls": 2 * self.tokens * (blocks / flops[name.partition("-")[0]] + head),
            "attention": self.tokens * shape.layers * attention / attention_flops,
            "norms, casts and the rest": moved / bandwidth,
            "optimizer": (optimizer * self.trained_weights + 28 * self.adapter_weights) / bandwidth,
        }
        launch_ms = REPLAY_MS if replays else way.launch_ms
        launches = passes * shape.layers * launch_ms * (LORA_LAUNCHES if lora else 1)
        return parts | {"waiting for Python": max(launches - sum(parts.values()), 0)}

    def table(self, gpu: str | Gpu = "H100") -> pd.DataFrame:
        card = get_gpu(gpu, CARDS | {"T4": T4})
        ways = pd.Index(self.ways(card), name="way")
        gib = pd.Series([sum(self.memory(way).values()) / 2**30 for way in ways], ways)
        ms = pd.Series([sum(self.milliseconds(way, card).values()) for way in ways], ways)
        basis = "from H100 measurements" if gpu == "H100" else "scaled from the data sheet"
        basis += ", for one full batch a step"
        if not self.shape.fusable:
            basis += ", as if for a Llama"
        if self.shape.tower:
            basis += NO_TOWER
        # The allocator reserves a little more than it hands out, and CUDA itself takes some.
        fits = 1.03 * gib + 1 <= card.gib
        columns = {"gib": gib, "ms": ms, "fits": fits, "speed": ms["bf16"] / ms}
        return pd.DataFrame(columns | {"estimated": basis})


def forecast(
    config: "PretrainedConfig | nn.Module | str | Path",
    batch: int = 8,
    context: int = 2048,
    gpu: str | Gpu = "H100",
    weights: str = "fp32",
    lora_rank: int | None = None,
    *,
    checkpointing: bool = False,
    masters: bool = True,
) -> pd.DataFrame:
    """Estimate a training step on one GPU, with a row for each way to train that could run there.

    config: a transformers config, a model's name or folder, or a model. No weight is read.
    weights: the dtype that the model is loaded in, "fp32" or "bf16".
    masters: as in `convert`, BF16 weights that train get FP32 masters. The lean rows need none.
    lora_rank: freeze the model, and put adapters of this rank on the blocks' linear layers.

    The rows are the benchmark's cases, so "bf16" is compiled, and every row has a chunked loss.
    A step is one full batch: the estimate does not cover padding or gradient accumulation.
    `gib` is the peak memory, `ms` the step's time, and `speed` is against the "bf16" row.
    """
    context = at_least("context", context, 1, up_to=MOST_CONTEXT)
    tokens = at_least("batch", batch, 1, up_to=MOST_BATCH) * context
    size = {"fp32": 4, "bf16": 2}[one_of("weights", weights, ("fp32", "bf16"))]
    rank = 0 if lora_rank is None else at_least("lora_rank", lora_rank, 1, up_to=MOST_RANK)
    shape = Shape.of(config)
    if shape.expert_weights:
        raise SettingError("No mixture of experts has been measured. Use helpers.assess on a GPU.")
    adapters = rank * sum((inputs + outputs) * count for inputs, outputs, count in shape.matrices)
    step = Step(
        *(shape, tokens, context, size),
        trained=0 if rank else 1,
        tables_train=not rank,
        adapter_weights=adapters,
        checkpointing=bool(checkpointing),
        store_frozen=True,
        masters=bool(masters),
    )
    return step.table(gpu)
