"""Do the largest batch and context that `memory` predicts really fit under a memory cap?"""

import itertools
import math
from typing import Any

from helpers.analysis import memory
from helpers.benchmark.runner import run_jobs
from helpers.benchmark.worker import Job
from helpers.sizes import get_size

CASES = ("bf16-compiled", "fp8-fused")
CAPS_GIB = (16, 24)
SHAPES = {"batch": get_size("wide"), "context": get_size("wide", batch=4)}
EXCESS = 1.2  # a second trial, this much larger, should run out of memory


def measure() -> dict[str, Any]:
    trials, jobs = [], []
    for case, gib, (field, size) in itertools.product(CASES, CAPS_GIB, SHAPES.items()):
        predicted = memory.largest(size, case, field, gib)
        step = 1 if field == "batch" else 64
        for value in predicted, step * math.ceil(EXCESS * predicted / step):
            trials.append({"cap_gib": gib, "varied": field, "predicted": predicted})
            jobs.append(Job(get_size(size, **{field: value}), case, 1, 1, cap_gib=gib))
    kept = ("case", "batch", "context", "status", "peak_mib", "reserved_mib")
    results = run_jobs(jobs, together=len(jobs))  # waiting, they hold 35 GiB between them
    rows = [
        trial | {key: row.get(key) for key in kept}
        for trial, row in zip(trials, results, strict=True)
    ]
    return {"size": "wide", "rows": rows}
