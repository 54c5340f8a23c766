"""Keeps copies of one process from drawing the same numbers, unless the user asked for those."""

import functools
import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy.random


class GlobalGenerator:
    """Notes whether a module's generator has been given a seed."""

    def __init__(self, module: ModuleType, *setters: str) -> None:
        self._seed: Callable[[], None] = module.seed
        self._chosen = False
        for name in ("seed", *setters):
            self._watch(module, name)

    def reseed(self) -> None:
        if not self._chosen:
            self._seed()

    def _watch(self, module: ModuleType, name: str) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = original(*arguments, **keywords)
            self._chosen = any(value is not None for value in (*arguments, *keywords.values()))
            return result

        # So that pickle finds it, as when it is a process pool's initializer.
        watched.__module__, watched.__qualname__ = module.__name__, name
        setattr(module, name, watched)


GENERATORS = [
    GlobalGenerator(random, "setstate"),
    GlobalGenerator(numpy.random, "set_state", "set_bit_generator"),
]


def reseed() -> None:
    for generator in GENERATORS:
        generator.reseed()
