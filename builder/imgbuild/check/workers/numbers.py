"""Problems for the GPU, with their answers worked out here on the CPU.

The inputs are new in every run, so that no recorded result can pass. They are small whole numbers, whose
products and sums are exact even in TF32.
"""

from __future__ import annotations

import math
import os
from itertools import product
from typing import NamedTuple, Sequence

from imgbuild.check.results import WRONG_NUMBERS
from imgbuild.check.workers import Fault

_TOLERANCE = 0.02
"""For algorithms such as FFT and Winograd, which round. One wrong term is off by at least 1."""

IMAGE = (1, 3, 8, 10)
FILTERS = (4, 3, 3, 3)
RESULT = (1, 4, 6, 8)
"""The shapes of the convolution, in NCHW order."""
ATTENTION = 64
"""Both the length and the width of a head, which every back end takes."""


class Trial(NamedTuple):
    got: Sequence[float]
    expected: Sequence[float]
    ran_on: int | None
    """The GPU that the library says did the work; None for the CPU."""


def random_values(*shape: int) -> list[float]:
    return [(-3.0, -2.0, -1.0, 1.0, 2.0, 3.0)[byte % 6] for byte in os.urandom(math.prod(shape))]


def convolution() -> tuple[list[float], list[float], list[float]]:
    """Return an image, filters and their cross-correlation without padding, each flattened."""
    image, filters = random_values(*IMAGE), random_values(*FILTERS)
    _, channels, height, width = IMAGE
    _, _, rows, columns = FILTERS
    result = [
        sum(
            image[(c * height + y + r) * width + x + s]
            * filters[((k * channels + c) * rows + r) * columns + s]
            for c, r, s in product(range(channels), range(rows), range(columns))
        )
        for k, y, x in product(*map(range, RESULT[1:]))
    ]
    return image, filters, result


def attention() -> tuple[list[list[list[float]]], list[float]]:
    """Return one head's queries, keys and values, by row, and the flattened result. All are exact in FP16."""
    rows = range(ATTENTION)
    q, k, v = ([random_values(ATTENTION) for _ in rows] for _ in range(3))
    q = [[value / 4 for value in row] for row in q]
    result = []
    for query in q:
        weights = [math.exp(sum(a * b for a, b in zip(query, key)) / math.sqrt(ATTENTION)) for key in k]
        total = sum(weights)
        result += [sum(a * b for a, b in zip(weights, column)) / total for column in zip(*v)]
    return [q, k, v], result


def square_add() -> tuple[list[float], list[float], list[float]]:
    """Return x, y and x * x + y."""
    x, y = random_values(128), random_values(128)
    return x, y, [a * a + b for a, b in zip(x, y)]


def verify(trial: Trial, device: int | None) -> None:
    if trial.ran_on != device:
        where = "the CPU" if trial.ran_on is None else f"GPU {trial.ran_on}"
        raise Fault(
            f"the work ran on {where} instead",
            "The framework fell back silently. Its output and the load checks say what it could not use.",
        )
    wrong = "Try another GPU or driver to tell a faulty card from a faulty library, and do not use this pair."
    if len(trial.got) != len(trial.expected):
        raise Fault(
            f"the result has {len(trial.got)} values, not {len(trial.expected)}", wrong, WRONG_NUMBERS
        )
    for index, (got, expected) in enumerate(zip(trial.got, trial.expected)):
        # Written this way round so that NaN fails.
        if not abs(got - expected) <= _TOLERANCE:
            raise Fault(
                f"wrong result: value {index} is {got:g}, and the CPU's is {expected:g}", wrong, WRONG_NUMBERS
            )
