"""Sending jobs to Dask workers, and sending them again when a worker dies."""

import json
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from stgp.batch._job import Job, Outcome, run_job
from stgp.batch._settings import SETTINGS

# Pyro's stack of handlers belongs to the process, so two batches on one worker must take turns.
_FIT_LOCK = threading.Lock()


def dispatch(
    client: Any, jobs: list[Job], on_start: Callable[[Job], None], log: Callable[[str], None]
) -> Iterator[tuple[Job, Outcome]]:
    """Run the jobs, one at a time on each worker, and yield them as they end.

    Dask itself would queue a dead worker's job behind another job, and count the next death against both.
    """
    waiting, had_workers = deque(jobs), True
    running: dict[str, tuple[Job, Any]] = {}
    deaths: Counter[str] = Counter()
    while waiting or running:
        workers = _call_scheduler(client.nthreads)
        for address, (job, future) in list(running.items()):
            if address in workers and not future.done():
                continue
            del running[address]
            if (outcome := _collect(client, future)) is not None:
                note = "A worker died, and the slide was fitted again." if deaths[job.name] else ""
                yield job, replace(outcome, message=f"{note} {outcome.message}".strip())
                continue
            deaths[job.name] += 1
            if deaths[job.name] < SETTINGS.max_worker_deaths:
                log(f"{job.name}: its worker died")
                waiting.append(job)
            else:
                remedy = "It may have run out of memory: use fewer jobs, fewer genes or larger bins."
                yield job, Outcome(False, f"{deaths[job.name]} workers died while fitting this slide. {remedy}")
        if waiting and had_workers and not workers:
            log("Waiting for a worker.")
        had_workers = bool(workers)
        for address in sorted(workers.keys() - running.keys())[: len(waiting)]:
            job, key = waiting.popleft(), f"stgp-{uuid.uuid4().hex}"
            on_start(job)
            future = client.submit(_run, job, key, rank_on_host(address, workers), key=key, workers=[address])
            running[address] = job, future
        if waiting or running:
            time.sleep(SETTINGS.poll_seconds)


def rank_on_host(address: str, workers: Iterable[str]) -> int:
    """A worker's place among those of its machine, which take the GPUs in turn."""
    host = address.rpartition(":")[0]
    return sorted(other for other in workers if other.rpartition(":")[0] == host).index(address)


def _call_scheduler(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except Exception as error:  # The error's class depends on how far the client has closed.
        raise ConnectionError("The Dask scheduler is gone. Run again to fit the remaining slides.") from error


def _collect(client: Any, future: Any) -> Outcome | None:
    """None if the worker died first."""
    from distributed import KilledWorker

    events = _call_scheduler(client.get_events, future.key)
    error = future.exception() if future.status == "error" else None
    future.release()
    if events:
        return Outcome(**json.loads(events[-1][1]))
    return None if error is None or isinstance(error, KilledWorker) else Outcome.of_error(error)


def _run(job: Job, topic: str, rank: int) -> None:
    import matplotlib
    import numba
    import torch
    from distributed import get_worker
    from threadpoolctl import threadpool_limits

    worker, device = get_worker(), job.options.device
    threads = worker.state.nthreads
    with _FIT_LOCK, threadpool_limits(threads):
        matplotlib.use("agg")  # Jobs run off the main thread, where no window may be made.
        torch.set_num_threads(threads)
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        if device in ("auto", "cuda") and torch.cuda.device_count() > 1:
            device = f"cuda:{rank % torch.cuda.device_count()}"
        outcome = run_job(job, device)
    # An event is kept by the scheduler. A returned value would stay on the worker, and die with it.
    worker.log_event(topic, json.dumps(asdict(outcome), default=lambda number: number.item()))
