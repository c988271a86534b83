"""Run benchmark jobs, each in a fresh process, and never two on the GPU's clock at once."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from helpers.benchmark.worker import READY, ROW, Job

COMMAND = [sys.executable, "-m", "helpers.benchmark.worker"]
# Segments that grow in place keep reserved memory close to allocated memory, in every case.
ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


class Worker:
    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self.job = job
        self.row: dict[str, Any] | None = None
        self.log = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self.process = subprocess.Popen(
            [*COMMAND, json.dumps(asdict(job))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            env=ALLOCATOR | os.environ,
        )
        cleanup.enter_context(self.process)
        cleanup.callback(self.process.kill)

    def listen(self) -> bool:
        """Wait until the worker is ready (True) or has ended (False)."""
        for line in self.process.stdout or ():
            if line.startswith(READY):
                return True
            if line.startswith(ROW):
                self.row = json.loads(line.removeprefix(ROW))
                break
        return False

    def finish(self, ready: bool) -> dict[str, Any]:
        if ready and self.process.stdin and self.process.poll() is None:
            print(file=self.process.stdin, flush=True)
            self.listen()
        if self.row is None:
            code = self.process.wait()
            self.log.seek(0)
            trace = self.log.read().strip()
            print(trace[-3000:], file=sys.stderr)
            self.row = {"status": "failed", "reason": f"its process ended with code {code}"}
        self.process.kill()  # its memory must be free before the next case starts
        self.process.wait()
        size = self.job.size
        known = {"size": size.name, "case": self.job.case, "width": size.width}
        known |= {"layers": size.layers, "batch": size.batch, "context": size.context}
        return known | dict.fromkeys(["step_ms", "peak_mib", "loss"]) | self.row


def run_jobs(jobs: Sequence[Job], together: int = 1) -> Iterator[dict[str, Any]]:
    """A row per job. `together` of them start and compile at once, then take turns to be timed."""
    for first in range(0, len(jobs), together):
        with ExitStack() as cleanup:
            workers = [Worker(job, cleanup) for job in jobs[first : first + together]]
            ready = [worker.listen() for worker in workers]
            for worker, is_ready in zip(workers, ready, strict=True):
                yield worker.finish(is_ready)
