"""A roofline estimate of serving a language model. It is arithmetic: no such model was run.

`model` is anything that `Shape.of` takes, such as a transformers config. The default is Llama 3.1
70B, whose shape is from `models/sku_list.py` in github.com/meta-llama/llama-models and
`llama/model.py` in github.com/meta-llama/llama3. The GPUs' dense peaks and bandwidths are from
`compute/accelerator/README.md` in github.com/stas00/ml-engineering. That page gives the B200
192 GB, which is the 179 GiB of docs.vultr.com's HGX B200 hardware overview.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, fields

from helpers.errors import SettingError, as_float, at_least, one_of
from helpers.serving.precisions import Plan, row_bytes
from helpers.serving.shapes import Described, Shape

LLAMA_70B = Shape(
    width=8192,
    layers=80,
    heads=64,
    kv_heads=8,
    head=128,
    vocabulary=128256,
    # Q, K and V; attention's output; gate and up; down.
    matrices=((8192, 10240, 80), (8192, 8192, 80), (8192, 2 * 28672, 80), (28672, 8192, 80)),
)
GPU_COUNTS = (1, 2, 4, 8)
MOST_CONTEXT, MOST_GPUS = 10**8, 10**6
MOST_USERS = 10**15  # `best` tries as many as fit, which is billions for a toy model


@dataclass(frozen=True)
class Gpu:
    gib: float
    tb_per_s: float
    tflops: Mapping[str, float]  # dense, for each format that it has tensor cores for

    def __post_init__(self) -> None:
        if not isinstance(self.tflops, Mapping) or "bf16" not in self.tflops:
            raise SettingError("Give the GPU's 16-bit rate too, as in tflops={'bf16': 989}.")
        rates = {f"tflops[{name!r}]": rate for name, rate in self.tflops.items()}
        for name, value in {"gib": self.gib, "tb_per_s": self.tb_per_s, **rates}.items():
            if not 0 < as_float(name, value) <= 10**6:
                raise SettingError(f"{name} is {value!r}. Give a number above 0, up to 1,000,000.")


GPUS = {  # the SXM versions
    "A100": Gpu(80, 2.0, {"bf16": 312, "int8": 624}),
    "H100": Gpu(80, 3.35, {"bf16": 989, "int8": 1979, "fp8": 1979}),
    "B200": Gpu(179, 8.0, {"bf16": 2250, "int8": 4500, "fp8": 4500, "nvfp4": 9000, "mxfp4": 9000}),
}
# NVIDIA's published peaks, without sparsity.
CARDS = GPUS | {
    "L4": Gpu(22.5, 0.3, {"bf16": 121, "fp8": 242}),
    "H200": Gpu(140, 4.8, {"bf16": 989, "fp8": 1979}),
}


@dataclass(frozen=True)
class Assumptions:
    prompt: int  # tokens in a request
    reply: int  # tokens generated for it
    user_speed: float  # tokens a second that each user must get
    bandwidth_share: float  # of the peak, that kernels reach
    compute_share: float
    memory_share: float  # for the weights and the cache; the rest is working space
    split_share: float  # of the speed, that communication leaves each time the GPUs double
    overhead_ms: float  # in every step: norms, casts, sampling, launches

    def __post_init__(self) -> None:
        at_least("prompt", self.prompt, 1, up_to=MOST_CONTEXT)
        at_least("reply", self.reply, 1, up_to=MOST_CONTEXT)
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise SettingError(f"{field.name} is {value!r}. Give a number, 0 or more.")
            if field.name.endswith("share") and not 0 < value <= 1:
                raise SettingError(f"{field.name} is {value!r}. Give a share above 0, up to 1.")


def get_gpu(name: str | Gpu, known: Mapping[str, Gpu] = CARDS) -> Gpu:
    return name if isinstance(name, Gpu) else known[one_of("GPU", name, known)]


def weight_bytes(plan: Plan, model: Described = LLAMA_70B) -> float:
    if plan.keep:
        raise SettingError("The estimate gives every layer the same scheme. Leave keep out.")
    shape = Shape.of(model)
    blocks = sum(n * rows * row_bytes(inputs, plan.weights) for inputs, rows, n in shape.matrices)
    return blocks + 2 * shape.table_weights * (1 if shape.tied else 2)


def kv_bytes(plan: Plan, model: Described = LLAMA_70B) -> float:
    """For one token. A sliding window, which would drop old tokens, is not counted."""
    shape = Shape.of(model)
    return 2 * shape.layers * shape.kv_heads * row_bytes(shape.head, plan.kv)


def arithmetic(gpu: str, plan: Plan) -> str:
    """A matmul is fast only if both operands share a format that the GPU has tensor cores for.

    Otherwise its weights are stored small, and widened to BF16 as they are read.
    """
    weights, activations = (scheme.split("-")[0] for scheme in (plan.weights, plan.activations))
    return weights if weights == activations and weights in get_gpu(gpu).tflops else "bf16"


def users_that_fit(
    gpu: str, count: int, plan: Plan, given: Assumptions, model: Described = LLAMA_70B
) -> int:
    """Each has room for a whole prompt and reply."""
    count = at_least("count", count, 1, up_to=MOST_GPUS)
    free = count * get_gpu(gpu).gib * 2**30 * given.memory_share - weight_bytes(plan, model)
    return max(0, int(free / ((given.prompt + given.reply) * kv_bytes(plan, model))))


def step_seconds(
    gpu: str, count: int, plan: Plan, users: int, given: Assumptions, model: Described = LLAMA_70B
) -> dict[str, float]:
    """The parts of the time in which every user gets one token, with `count` GPUs as one."""
    count = at_least("count", count, 1, up_to=MOST_GPUS)
    users = at_least("users", users, 1, up_to=MOST_USERS)
    card, together = get_gpu(gpu), count * given.split_share ** math.log2(count)
    bandwidth = together * given.bandwidth_share * card.tb_per_s * 1e12
    flops = {name: together * given.compute_share * t * 1e12 for name, t in card.tflops.items()}
    shape = Shape.of(model)
    head, experts, skipped = 2 * shape.table_weights, shape.expert_weights, 1 - shape.experts_used
    blocks = weight_bytes(plan, shape) - head * (1 if shape.tied else 2)

    def linears(tokens: int) -> float:
        """The embedding is only looked up, and an expert is read only if a token goes to it."""
        reading = head + blocks * (1 - experts * skipped**tokens / shape.block_weights)
        work = 2 * (shape.block_weights - experts * skipped) * tokens
        return max(reading / bandwidth, work / flops[arithmetic(gpu, plan)])

    causal_attention = 2 * shape.layers * shape.heads * shape.head * given.prompt**2 / flops["bf16"]
    cache = users * (given.prompt + given.reply / 2) * kv_bytes(plan, shape)
    return {
        "linear layers": linears(users),
        "reading the cache": cache / bandwidth,
        # A user leaves after `reply` steps, and the prompt of the next one holds everybody up.
        "new prompts": users / given.reply * (linears(given.prompt) + causal_attention),
        "overhead": given.overhead_ms / 1000,
    }


@dataclass(frozen=True)
class Deployment:
    count: int  # GPUs
    users: int
    user_speed: float  # tokens a second
    limit: str  # what keeps one more user out: "memory" or "speed"

    @property
    def per_gpu(self) -> float:
        """Generated tokens a second."""
        return self.users * self.user_speed / self.count


def best(
    gpu: str, plan: Plan, given: Assumptions, model: Described = LLAMA_70B
) -> Deployment | None:
    """The GPUs and users that give most tokens a GPU; None if nothing fits and is fast enough."""
    found, shape = [], Shape.of(model)
    for count in GPU_COUNTS:
        room = users_that_fit(gpu, count, plan, given, shape)

        def speed(users: int, count: int = count) -> float:
            return 1 / sum(step_seconds(gpu, count, plan, users, given, shape).values())

        # Each further user slows the others but adds to the total, so take as many as can be had.
        users = bisect_right(range(1, room + 1), -given.user_speed, key=lambda n: -speed(n))
        if users:
            limit = "memory" if users == room else "speed"
            found.append(Deployment(count, users, speed(users), limit))
    return max(found, key=lambda deployment: deployment.per_gpu, default=None)
