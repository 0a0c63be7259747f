"""The device, and the global state of torch and Pyro while a model runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pyro
import torch

# The rest of a GPU's free memory is left for the dense blocks and their gradients.
_RESIDENT_SHARE = 0.4


def fits_on_device(n_bytes: int, device: torch.device) -> bool:
    """Whether data of this size may stay on the device for a whole fit."""
    return device.type != "cuda" or n_bytes <= _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]


def pick_device(device: str | torch.device) -> torch.device:
    """Resolve `"auto"`, and refuse a device that this machine lacks."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    remedy = "Use device='auto', 'cpu', 'cuda' or 'cuda:N'."
    try:
        picked = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"Unknown device {device!r}. {remedy}") from None
    if picked.type == "cpu":
        return picked
    if picked.type != "cuda":
        raise ValueError(f"Device {device!r} is not supported. {remedy}")
    if (picked.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device={str(device)!r} was asked for, but PyTorch sees {torch.cuda.device_count()} CUDA devices. "
            "Use device='cpu', or install a CUDA build of PyTorch on a machine with a GPU."
        )
    return torch.device("cuda", torch.cuda.current_device() if picked.index is None else picked.index)


@contextmanager
def torch_threads(n_threads: int | None) -> Iterator[int]:
    """Run torch on this many threads, or with None on as many as now. Yields the number before."""
    before = torch.get_num_threads()
    if n_threads in (None, before):
        yield before
        return
    torch.set_num_threads(n_threads or before)
    try:
        yield before
    finally:
        torch.set_num_threads(before)


@contextmanager
def threads_for_kernels(device: torch.device) -> Iterator[int | None]:
    """Hand torch's threads to the tuned CPU routines: idle OpenMP and BLAS threads would spin on their cores.

    Yields their number, or None on a GPU.
    """
    if device.type != "cpu":
        yield None
        return
    from stgp._core.cpu.jit import single_threaded_blas

    with torch_threads(1) as n_threads, single_threaded_blas():
        yield n_threads


@contextmanager
def isolated(seed: int = 0, device: torch.device | None = None) -> Iterator[None]:
    """Run seeded, in float32 and with gradients on, then put the user's global state back."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(pyro.validation_enabled(False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # torch.manual_seed would also reseed GPUs whose state was not saved.
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            stack.enter_context(torch.cuda.device(gpu))
            torch.cuda.manual_seed(seed)
        yield


def ranges(n: int, n_parts: int) -> list[slice]:
    """`range(n)` in near-equal parts."""
    n_parts = max(1, min(n, n_parts))
    return [slice(n * k // n_parts, n * (k + 1) // n_parts) for k in range(n_parts)]
