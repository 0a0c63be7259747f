"""Real processes, really killed."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anndata as ad
import dask
import distributed
import numpy as np
import psutil
import pytest
import torch
from distributed import Client
from threadpoolctl import threadpool_limits

import stgp
from stgp.batch import _dispatch
from stgp.batch._runners import local_cluster

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's signals and process tables")
OPTIONS = {"max_epochs": 2, "n_blocks": 0, "calibration": False, "progress": False}

# Run in a worker. The first fit in any worker stops after one epoch and waits there to be killed.
HOLD_FIRST_FIT = """
import os, time

def update(bar):
    try:
        os.symlink(str(os.getpid()), os.environ["HELD"])
    except FileExistsError:
        return
    time.sleep(600)

if not os.path.islink(os.environ["HELD"]):
    from stgp._core import train
    from stgp.batch._report import Report

    train.tqdm.update = update
    Report.thumbnail, Report.pictures = lambda self: "", lambda self, genes: {}
"""

# The command, killed once the second slide's matrix is in its file and the rest is not.
DIE_WHILE_WRITING = """
import os, signal
from stgp._cli import main
from stgp.batch import _outputs
from stgp.batch._report import Report

write_elem, written = _outputs.write_elem, []

def die(store, key, adata):
    if written:
        write_elem(store, "X", adata.X)
        store.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    written.append(write_elem(store, key, adata))

_outputs.write_elem = die
Report.thumbnail, Report.pictures = lambda self: "", lambda self, genes: {}
main()
"""


@pytest.mark.slow
def test_worker_killed_mid_fit(slides, tmp_path, monkeypatch):
    monkeypatch.setenv("HELD", str(held := tmp_path / "held"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    environment, slides = dict(os.environ), slides[:2]
    with (
        dask.config.set({"distributed.worker.preload": [HOLD_FIRST_FIT]}),
        ThreadPoolExecutor() as pool,
        local_cluster(2) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        sockets = [c for process in (psutil.Process(), *workers) for c in process.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        assert not any(name.startswith("distributed.dashboard.scheduler") for name in sys.modules)

        running = pool.submit(stgp.batch.fit, slides, tmp_path / "out", scheduler=cluster.scheduler_address, **OPTIONS)
        while not held.is_symlink() and not running.done():
            time.sleep(0.05)
        next(worker for worker in workers if worker.pid == int(os.readlink(held))).kill()
        summary = running.result(timeout=300)
    assert dict(os.environ) == environment
    assert list(summary["status"]) == ["ok", "ok"]
    assert summary["message"].str.contains("A worker died").sum() == 1

    threads = torch.get_num_threads()
    try:
        with threadpool_limits(1):
            torch.set_num_threads(1)
            for path in slides:
                alone = stgp.tl.fit_mogp(stgp.read(path), max_epochs=2, n_blocks=0, progress=False, copy=True)
                saved = ad.read_h5ad(tmp_path / "out" / path.name)
                np.testing.assert_array_equal(saved.obsm["X_mogp"], alone.obsm["X_mogp"])
                np.testing.assert_array_equal(stgp.tl.predict_mogp(saved).X, stgp.tl.predict_mogp(alone).X)
    finally:
        torch.set_num_threads(threads)


def test_slide_that_kills_every_worker_fails_alone(monkeypatch):
    def run(job, topic, rank):
        if job == "bad":
            os.kill(os.getpid(), signal.SIGKILL)
        distributed.get_worker().log_event(topic, '{"ok": true}')

    class Named(str):
        name = property(str)

    # Stand-ins that need no stgp, so that a new worker is quick to start.
    monkeypatch.setattr(_dispatch, "_run", run)
    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        outcomes = dict(_dispatch.dispatch(client, list(map(Named, ["bad", "b", "c"])), print, print))
    assert "3 workers died" in outcomes["bad"].message
    assert [(outcomes[name].ok, outcomes[name].message) for name in "bc"] == [(True, "")] * 2


@pytest.mark.slow
def test_killed_command_leaves_no_partial_file_and_the_rerun_finishes(fit, slides, tmp_path, capsys):
    flags = ["--out", tmp_path / "out", "--max-epochs", "2", "--n-blocks", "0", "--no-calibration"]
    ended = subprocess.run([sys.executable, "-c", DIE_WHILE_WRITING, "fit", *slides, *flags], check=False)
    assert ended.returncode == -signal.SIGKILL
    assert sorted(os.listdir(tmp_path / "out")) == ["a.h5ad", "a.html", "index.html", "summary.csv"]
    assert (tmp_path / "out" / "summary.csv").read_text().count('failed,"Not finished') == 2

    summary = fit(slides, progress=True)
    assert list(summary["status"]) == ["ok"] * 3
    assert list(summary["message"].str.startswith("Skipped")) == [True, False, False]
    # The slide that the command died on goes last.
    assert [line for line in capsys.readouterr().err.splitlines() if "started" in line] == ["c: started", "b: started"]


def test_no_scheduler_at_the_address(fit, slides):
    with socket.socket() as ours, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="No Dask scheduler answers"):
            fit(slides, scheduler=f"tcp://127.0.0.1:{ours.getsockname()[1]}")


def test_workers_of_a_machine_take_its_gpus_in_turn():
    workers = ["tcp://one:3", "tcp://two:1", "tcp://one:1", "tcp://one:2", "tcp://two:2"]
    assert [_dispatch.rank_on_host(worker, workers) for worker in workers] == [2, 0, 0, 1, 1]
