"""Checks of the numbers that users give to datasets and loaders."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch

from shardmill.base.errors import UsageError


def whole_number(name: str, value: object, least: int = 1) -> int:
    """The argument `name` as an int. A float such as `1e6` or `8.0` is taken if it has no fraction."""
    number: Any = value.item() if isinstance(value, np.ndarray | torch.Tensor) and not value.ndim else value
    is_a_number = isinstance(number, Real) and not isinstance(number, bool) and math.isfinite(number)
    if is_a_number and number == int(number) >= least:
        return int(number)
    wanted = "a positive whole number" if least == 1 else f"a whole number of {least} or more"
    raise UsageError(f"{name} must be {wanted}, not {value!r:.80}.")


def whole_number_or_none(name: str, value: object, least: int = 1) -> int | None:
    return None if value is None else whole_number(name, value, least)
