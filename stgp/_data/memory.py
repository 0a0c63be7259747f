"""How much memory this process may still take, and the refusal of a result that needs more."""

import math
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_LIST, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def check_memory(shape: tuple[int, ...], remedy: str, *, itemsize: int = 4, what: str | None = None) -> None:
    """Refuse a dense result that would not fit in free memory."""
    needed, free = math.prod(map(int, shape)) * itemsize, free_memory()
    if needed > free:
        what = what or f"The result ({' x '.join(f'{n:,}' for n in shape)} values)"
        raise ValueError(
            f"{what} would take {needed / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} GiB is free. {remedy}"
        )


def free_memory() -> int:
    """In bytes. A container, a cluster job or `ulimit` may allow much less than the machine has."""
    process, free = psutil.Process(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        used = process.memory_info()
        for resource, in_use in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - in_use)
        free += [limit - used.rss for limit in _cgroup_limits()]
    return max(0, min(free))


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's control group and of those above it, in either version of cgroups."""
    for line in _CGROUP_LIST.read_text().splitlines() if _CGROUP_LIST.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        folder, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(group.lstrip("/"))
        for file in (_CGROUP_ROOT / folder / level / name for level in (own, *own.parents)):
            if file.is_file() and (text := file.read_text().strip()).isdigit():
                yield int(text)
