"""A few launches that stand for many, where speed matters more than covering every autotune config."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from patchstack.audit.launch import Launch

T = TypeVar("T")


def thinned(launches: Sequence[Launch]) -> list[Launch]:
    """Of a kernel's autotune configs, those with the smallest and the largest blocks are kept. And of the thousands
    of launches that a loop on the host may make, the first, the last and the one that reaches farthest.
    """
    configs: dict[tuple[str, str], list[dict[str, str]]] = {}
    for launch in launches:
        configs.setdefault((launch.file, launch.kernel), []).append(launch.config)
    chosen = {kernel: extremes(each, dict) for kernel, each in configs.items()}
    groups: dict[object, list[int]] = {}
    for number, launch in enumerate(launches):
        if launch.config in chosen[launch.file, launch.kernel]:
            groups.setdefault((launch.lower, launch.site), []).append(number)
    kept = {n for each in groups.values() for n in (each[0], each[-1], max(each, key=lambda n: launches[n].reach))}
    return [launches[number] for number in sorted(kept)]


def extremes(configs: Sequence[T], settings: Callable[[T], Mapping[str, object]]) -> list[T]:
    """The config with the smallest blocks, and the one with the largest."""

    def size(config: T) -> int:
        return math.prod(int(str(value)) for value in settings(config).values() if str(value).isdecimal())

    return [min(configs, key=size), max(configs, key=size)]
