"""What a CUDA graph is worth at `mini`: the real training loop, with and without one."""

from typing import Any

from helpers.data.synthetic import reversal_task
from helpers.training.loop import train

STEPS = 40


def measure() -> dict[str, Any]:
    data, rows = reversal_task(), []
    for precision, engine in ("bf16", "torch"), ("bf16", "te"), ("fp8", "te"):
        for graph in False, True:
            run = train(data, precision, engine, "mini", STEPS, graph=graph, progress=False)
            rows.append(
                {
                    "case": f"{precision}-{engine}",
                    "graph": graph,
                    "step_ms": round(run.step_ms, 3),
                    "peak_mib": round(run.peak_mib or 0, 1),
                }
            )
    return {"size": "mini", "steps": STEPS, "rows": rows}
