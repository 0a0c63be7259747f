"""The chain of steps that brings a stored fit from any released format to the current one.

A step maps plain arrays to plain arrays and leaves its input as it was. It spells out every name and constant,
because the code that it would otherwise borrow them from is free to change.
"""

from collections.abc import Callable, Mapping
from typing import Any

from stgp._data.migrations import dgp, gplvm, mogp

Step = Callable[[Mapping[str, Any]], dict[str, Any]]

FORMAT_VERSION = 2

# The first step of each model reads format 1.
STEPS: dict[str, tuple[Step, ...]] = {"mogp": mogp.STEPS, "gplvm": gplvm.STEPS, "dgp": dgp.STEPS}
