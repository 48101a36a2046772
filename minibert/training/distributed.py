"""The processes that train or predict together. A single process is rank 0 of 1, and does not communicate."""

import gc
import itertools
import os
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

Value = TypeVar("Value")

_group_indices = itertools.count()


def is_launched_by_torchrun() -> bool:
    """Whether torchrun started this process together with others."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ


def is_communication_error(error: RuntimeError) -> bool:
    """Whether `error` reports a lost process. gloo raises a plain RuntimeError, which names its source file."""
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


class DistributedContext:
    """`distributed=None` joins the processes of torchrun, but never uses the caller's own process group."""

    def __init__(self, device: torch.device | None = None, distributed: bool | None = False) -> None:
        self.rank = 0
        self.world_size = 1
        self.own_store: dist.Store | None = None  # of the process group, unless that is the caller's
        has_group = dist.is_available() and dist.is_initialized()
        if distributed is False or not (has_group or is_launched_by_torchrun()):
            return
        if has_group and distributed is None and dist.get_world_size() > 1:
            raise ValueError(
                "this process belongs to a process group: pass `distributed=True` if all its processes make this "
                "call and train one model, or `distributed=False` to train in this process alone"
            )
        if not has_group:
            self.own_store = _init_process_group(device)
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()

    def close(self) -> None:
        if self.own_store is not None:
            self.own_store = None
            gc.collect()  # a group that is still referenced keeps its threads, which can abort the process at exit
            dist.destroy_process_group()

    def all_reduce_sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def broadcast_from_rank_zero(self, value: Value) -> Value:
        """Returns rank 0's value on every rank. The others wait for it."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def gather_from_all_ranks(self, value: Value) -> list[Value]:
        """Returns the value of each rank on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def claim_indices(self, count: int) -> Iterator[int]:
        """Yields each index below `count` in exactly one process: the first that asks for another index."""
        if self.world_size == 1:
            yield from range(count)
            return
        assert self.own_store is not None
        key = self.broadcast_from_rank_zero(uuid.uuid4().hex)  # the store keeps its keys if torchrun restarts the job
        while (index := self.own_store.add(key, 1) - 1) < count:
            yield index

    def run_on_rank_zero(self, function: Callable[[], Value]) -> Value:
        """Calls `function` on rank 0 only. Every rank returns its result, or raises its OSError or ValueError."""
        result = None
        error = None
        if self.rank == 0:
            try:
                result = function()
            except (OSError, ValueError) as caught_error:
                error = caught_error
        result, error = self.broadcast_from_rank_zero((result, error))
        if error:
            raise error
        return cast(Value, result)


def _init_process_group(device: torch.device | None) -> "dist.Store":
    is_cuda = device is not None and device.type == "cuda"
    if is_cuda:
        torch.cuda.set_device(device)
    timeout = timedelta(hours=24)  # the others wait while rank 0 tokenizes a corpus
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(f"minibert/{next(_group_indices)}", store)  # an earlier group's keys stay in the store
    backend = "nccl" if is_cuda and dist.is_nccl_available() else "gloo"  # Windows has no NCCL
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    return store
