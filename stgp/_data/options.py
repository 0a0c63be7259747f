"""Checks of plain arguments."""

from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

from stgp._data.lookup import suggest

Seed = int | np.random.Generator | None

# Limits that the models share. Each is far above real use.
MAX_LATENT = 512
MAX_INDUCING = 10_000


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        hint = suggest(value, choices)
        hint = f" {hint}" if hint.startswith("Did") else ""
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.{hint}")


def check_count(
    name: str, value: object, minimum: int = 1, *, maximum: int | None = None, optional: bool = False
) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name}={int(value):,} is past the limit of {maximum:,}. Ask for fewer.")


def check_level(level: object) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must lie between 0 and 1 (0.9 for a 90% interval), not {level!r}.")


def as_seed(rng: Seed) -> int:
    """A number seeds as it is, a Generator gives one draw, and None is fresh entropy."""
    if rng is None or isinstance(rng, np.random.Generator):
        return int(np.random.default_rng(rng).integers(2**31))
    check_count("rng", rng, 0)
    return int(rng) % 2**32
