"""CUDA graphs for the fused layers. All those of one GPU share their memory, and so take turns.

A graph holds addresses, and no values. The weights are cast afresh for each replay, so nothing can
be stale.
"""

import functools
import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakValueDictionary

import torch
from torch import Tensor


def can_capture(x: Tensor) -> bool:
    """Only torch's own allocator has pools, and one capture cannot hold another."""
    native = x.is_cuda and torch.cuda.get_allocator_backend() == "native"
    return native and not torch.cuda.is_current_stream_capturing()


@functools.cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream's graphs share a cuBLAS workspace, which lies in the first one's pool."""
    return torch.cuda.Stream(device)


class Pool:
    """The memory that graphs work in. Keep it for as long as any of its graphs."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock, self.stream = device, threading.RLock(), capture_stream(device)
        self.first: torch.cuda.CUDAGraph | None = None
        self.placeholders: list[Tensor] = []
        self.most_tokens = 0  # that its blocks were made for

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Inside, no other thread or stream uses the pool."""
        with self.lock:
            if (stream := torch.cuda.current_stream(self.device)) != self.stream:
                stream.wait_stream(self.stream)
                self.stream = stream
            yield

    @contextmanager
    def capture(self) -> Iterator[torch.cuda.CUDAGraph]:
        """As `torch.cuda.graph`, which would always wait for the GPU and empty the memory's cache.

        Run the work once before, so that it compiles, and do that on the usual stream. On this one,
        cuBLAS would get a workspace outside the pool, which torch may free: pytorch/pytorch#193402.
        """
        graph, (free, total) = torch.cuda.CUDAGraph(), torch.cuda.mem_get_info(self.device)
        if free < total / 8:  # during a capture, torch cannot make room by itself
            torch.cuda.empty_cache()
        with self.lock, torch.cuda.stream(capture_stream(self.device)), ExitStack() as capture:
            if gc.isenabled():  # to collect an old graph now would spoil this one
                gc.disable()
                capture.callback(gc.enable)
            # In deterministic mode, `empty` fills with NaN, so each replay would erase its inputs.
            fills = torch._C._get_deterministic_fill_uninitialized_memory()
            capture.callback(torch._C._set_deterministic_fill_uninitialized_memory, fills)
            torch._C._set_deterministic_fill_uninitialized_memory(False)
            self.placeholders.clear()
            pool = self.first.pool() if self.first else torch.cuda.graph_pool_handle()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            capture.callback(graph.capture_end)
            yield graph
            self.fill(pool)
        self.first = self.first or graph

    def fill(self, pool: tuple[int, int]) -> None:
        """Nothing else can use the pool's free blocks, so `memory_allocated` should count them."""
        for segment in torch.cuda.memory_snapshot(pool, include_traces=False):
            for block in segment["blocks"] if segment["segment_type"] == "large" else ():
                if block["state"] == "inactive" and (size := block["size"]) > 2**20:
                    self.placeholders += [torch.empty(size, dtype=torch.uint8, device=self.device)]


POOLS: WeakValueDictionary[torch.device, Pool] = WeakValueDictionary()


def pool_of(device: torch.device) -> Pool:
    return POOLS.get(device) or POOLS.setdefault(device, Pool(device))
