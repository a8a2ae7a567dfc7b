"""Choosing each tensor's type to minimize the estimated loss within a size budget.

This is a multiple-choice knapsack problem: each tensor takes exactly one of its candidate types.
It is solved by dynamic programming, with sizes rounded up to at most `CAPACITY_STEP_COUNT` steps.
"""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from nq.blocks.arithmetic import divide_up
from nq.blocks.catalog import FORMATS
from nq.io.tensors import compute_byte_size
from nq.models.planning.quantization_plan import TENSOR_TYPES, Plan, PlannedTensor, get_type_name
from nq.models.planning.recipes import RECIPES
from nq.models.planning.type_selection import WEIGHT_TYPES

# The types that every backend of llama.cpp has long supported.
CANDIDATE_TYPES = (
    "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "q2_k", "iq3_xxs", "iq3_s", "q3_k", "iq4_xs",
    "iq4_nl", "q4_0", "q4_k", "q4_1", "q5_0", "q5_k", "q5_1", "q6_k", "q8_0",
)  # fmt: skip
UNIT_EXPONENTS = {"": 0, "k": 3, "m": 6, "g": 9, "t": 12}
CAPACITY_STEP_COUNT = 1 << 17


def parse_size(size: int | str) -> int:
    """Return a byte count, from a number or from text such as "900MB" or "1.2 GB"."""
    match = re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*([kmgt]?)b?\s*", str(size).lower())
    if not match:
        raise ValueError(
            f"size must be a byte count, or have a decimal unit as in 900MB, not {size!r}"
        )
    return int(Decimal(match[1]).scaleb(UNIT_EXPONENTS[match[2]]))


class Budget:
    """A limit of `size` bytes or `bpw` bits per weight.

    `build_plan` returns the plan in which the named tensors have the given types.
    `candidates` maps each tensor without an override to its byte size in each type it may take.
    """

    def __init__(
        self,
        build_plan: Callable[[dict[str, str]], Plan],
        size: int | str | None,
        bpw: float | None,
    ) -> None:
        plan = build_plan({})
        # `size` includes the padding after each tensor, and `bpw` does not.
        alignment = 1 if size is None else int(plan.metadata.get("general.alignment", 32))
        self.candidates = {
            name: _compute_candidate_sizes(plan.tensors[name], alignment)
            for name in plan.non_overridden_names
        }
        self._build_plan, self._max_size = build_plan, None if size is None else parse_size(size)
        # Of equally small types the last is Q4_0, on whose grid QAT weights lie.
        self._smallest_types = {
            name: min(reversed(sizes), key=sizes.__getitem__)
            for name, sizes in self.candidates.items()
        }
        smallest_plan = build_plan(self._smallest_types)
        if self._max_size is not None:
            self._capacity_bytes = self._max_size - smallest_plan.size
        elif bpw is not None:
            self._capacity_bytes = int(min(bpw, 64) * plan.weight_count / 8)
            self._capacity_bytes -= sum(tensor.nbytes for tensor in smallest_plan.tensors.values())
        if self._capacity_bytes < 0:
            limit = f"bpw {bpw}" if size is None else f"size {size}"
            # Both sizes are rounded up, so that they are valid limits.
            raise ValueError(
                f"{limit} is too small: the smallest possible file is {smallest_plan.size} bytes "
                f"({math.ceil(smallest_plan.size / 1e5) / 10}MB), at "
                f"{math.ceil(smallest_plan.bits_per_weight * 100) / 100} bits per weight"
            )

    def choose_types(self, losses: Mapping[str, Any]) -> dict[str, str]:
        """Return the types with the minimum total loss within the limit.

        Each tensor's `losses` are in the order of its `candidates`.
        """
        if self._max_size is None:
            return self._solve_knapsack(losses, self._capacity_bytes)
        # The header grows with the number of rescaled tensors, which depends on the types.
        # Start from the header of the lossless types, and repeat with any larger one.
        lossless_types = {name: list(sizes)[-1] for name, sizes in self.candidates.items()}
        fixed_size = self._measure_fixed_size(lossless_types)
        available_size = self._max_size - self._sum_sizes(self._smallest_types)
        while fixed_size <= available_size:
            types = self._solve_knapsack(losses, available_size - fixed_size)
            fixed_size = self._measure_fixed_size(types)
            if fixed_size + self._sum_sizes(types) <= self._max_size:
                return types
        return self._smallest_types

    def _sum_sizes(self, types: Mapping[str, str]) -> int:
        return sum(self.candidates[name][tensor_type] for name, tensor_type in types.items())

    def _measure_fixed_size(self, types: dict[str, str]) -> int:
        """Return the bytes of the header and of the tensors that have no choice of type."""
        return self._build_plan(types).size - self._sum_sizes(types)

    def _solve_knapsack(self, losses: Mapping[str, Any], capacity_bytes: int) -> dict[str, str]:
        """`capacity_bytes` is the size budget minus the total size of the smallest types."""
        step = capacity_bytes // CAPACITY_STEP_COUNT + 1
        min_losses = np.zeros(capacity_bytes // step + 1)  # indexed by capacity, in steps
        best_indices, costs = {}, {}
        for name, sizes in self.candidates.items():
            costs[name] = [divide_up(size - min(sizes.values()), step) for size in sizes.values()]
            totals = np.full((len(sizes), len(min_losses)), np.inf)
            for total, cost, loss in zip(totals, costs[name], losses[name], strict=True):
                total[cost:] = min_losses[: max(len(min_losses) - cost, 0)] + loss
            min_losses, best_indices[name] = totals.min(0), totals.argmin(0).astype(np.uint8)
        types, capacity = {}, len(min_losses) - 1
        for name, indices in reversed(best_indices.items()):
            types[name] = list(self.candidates[name])[indices[capacity]]
            capacity -= costs[name][indices[capacity]]
        return types


def _compute_candidate_sizes(tensor: PlannedTensor, alignment: int) -> dict[str, int]:
    """Return the padded byte size of each smaller type that fits, and last of a lossless type."""
    source_type = get_type_name(tensor.source.tensor_type)
    lossless = source_type if source_type in WEIGHT_TYPES else "f32"
    names = [name for name in CANDIDATE_TYPES if tensor.shape[-1] % FORMATS[name].block_size == 0]
    sizes = {
        name: compute_byte_size(TENSOR_TYPES[name], tensor.shape) for name in [*names, lossless]
    }
    return {
        name: size + -size % alignment
        for name, size in sizes.items()
        if size < sizes[lossless] or name == lossless
    }


def select_nominal_recipe(types: Mapping[str, str]) -> str:
    """Return the recipe for `general.file_type`: the first one based on the most common type."""
    common_type = statistics.mode(types.values() or ["f16"])
    return next(
        (name for name, recipe in RECIPES.items() if recipe.base_type == common_type), "f16"
    )
