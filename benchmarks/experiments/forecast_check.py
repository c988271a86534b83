"""Benchmark other shapes than those that `forecast` was fitted to."""

from typing import Any

from helpers.benchmark.runner import run_jobs
from helpers.benchmark.worker import Job
from helpers.experiments.forecast_check import CASES, UNSEEN


def measure() -> dict[str, Any]:
    cases = [(size, case) for size in UNSEEN for case in size.cases if case in CASES]
    jobs = [Job(size, case, 3, profile=True) for size, case in cases if case != "bf16-lean"]
    kept, rows = ("size", "case", "status", "step_ms", "peak_mib", "profile_ms"), []
    for row in run_jobs(jobs, together=len(jobs)):
        rows.append({key: row.get(key) for key in kept})
        print(*rows[-1].values(), flush=True)
    return {"rows": rows}
