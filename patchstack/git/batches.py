"""Sharing a long list of small jobs among several git processes."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_SMALLEST = 100
_LARGEST = 1000  # git holds a batch's files in memory

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


def in_batches(do: Callable[[Sequence[_Job]], dict[_Job, _Result]], jobs: Sequence[_Job]) -> dict[_Job, _Result]:
    """The results of `do` for all the jobs, with a batch at a time on each core."""
    workers = min(os.cpu_count() or 1, 8)
    size = min(max(_SMALLEST, math.ceil(len(jobs) / workers)), _LARGEST)
    with ThreadPoolExecutor(workers) as pool:
        done = pool.map(do, (jobs[at : at + size] for at in range(0, len(jobs), size)))
        return {job: result for results in done for job, result in results.items()}
