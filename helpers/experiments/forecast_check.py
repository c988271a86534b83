"""How far is `forecast` from the benchmark, on other shapes than those that it was fitted to?"""

from dataclasses import replace

import pandas as pd

from helpers import recorded
from helpers.assessment.forecasting import WAYS, forecast
from helpers.benchmark.cases import BASELINE, LLAMA_SIZES, LlamaSize
from helpers.benchmark.llama import config_of

SMOLLM = LlamaSize("SmolLM2 1.7B, checkpointing", 2048, 8192, 24, 32, 32, 4, 4096, 49152, True)
QWEN = LlamaSize("Qwen2.5 7B, LoRA", 3584, 18944, 28, 28, 4, 2, 4096, 152064)
UNSEEN = [  # the largest is last, when no other process holds memory
    replace(SMOLLM, weights="bf16", checkpointing=True),
    replace(QWEN, weights="bf16", lora_rank=32),
    LlamaSize("Llama 3.2 3B", 3072, 8192, 28, 24, 8, batch=6, context=1024, tied=True),
]
CASES = {BASELINE if way == "bf16" else way: way for way in WAYS}


def errors(unseen: bool = True) -> pd.DataFrame:
    """The forecast beside the recording: on the unseen shapes, or on the benchmark's."""
    rows = recorded.load("forecast_check" if unseen else "benchmark")["rows"]
    tables = {}
    for size in UNSEEN if unseen else LLAMA_SIZES.values():
        own = [row for row in rows if row["size"] == size.name and row["case"] in CASES]
        real = pd.DataFrame(own).set_index("case").rename(CASES).rename_axis("way")
        settings = size.batch, size.context, "H100", size.weights, size.lora_rank
        told = forecast(config_of(size), *settings, checkpointing=size.checkpointing, masters=False)
        table = told.loc[real.index, ["gib", "ms", "speed"]].add_prefix("forecast ")
        table["gib"], table["ms"] = real["peak_mib"] / 1024, real["step_ms"]
        tables[size.name] = table.assign(speed=table["ms"]["bf16"] / table["ms"])
    return pd.concat(tables, names=["shape"])
