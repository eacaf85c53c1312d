"""The processes of a `torchrun`. Without one, there is a single process of rank 0."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

from covidnets.errors import UsageError


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def process_group() -> Iterator[None]:
    if world_size() == 1 or distributed.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            raise UsageError("start at most one process for each GPU")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # The others wait while the first process splits a data set or scores a task.
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(hours=4))
    try:
        yield
    finally:
        distributed.destroy_process_group()


@contextmanager
def first_rank_only() -> Iterator[bool]:
    """Says whether this process should write; all wait for each other before and after."""
    _barrier()
    yield rank() == 0
    _barrier()


def _barrier() -> None:
    if distributed.is_initialized():
        distributed.barrier()
