"""A job under torchrun's own rendezvous, whose nodes come and go."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
from support import GPT, ROOT, metrics, random_data, train, words

# A job of two ranks takes steps 1 to 3, a single rank 4 to 6, and three ranks the rest. Any other job waits.
SCRIPT = """import os, signal, sys, time
from megasp.cli.main import main
from megasp.training import auto_layout
from megasp.engine.engine import Engine
auto_layout._SECONDS, train_step = 0.1, Engine.train_step
def held(engine, progress, given):
    while int(os.environ["WORLD_SIZE"]) != (2, 1, 3)[progress.iteration // 3]:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # This step never ends, so no save can follow it.
        time.sleep(0.1)
    return train_step(engine, progress, given)
Engine.train_step = held
sys.exit(main("train"))
"""


def kill(launcher):
    with suppress(psutil.NoSuchProcess):
        for process in (*launcher.children(recursive=True), launcher):
            process.kill()
    launcher.wait()


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_node_is_killed_another_joins_and_the_losses_are_those_of_an_unbroken_run(tmp_path):
    argv = words(GPT, "--train-iters 9 --global-batch-size 12 --hidden-dropout 0.1") + random_data(tmp_path)
    train(argv + words("--metrics-file", tmp_path / "unbroken"))
    argv += words("--auto-layout --save-interval 1 --save", tmp_path / "run", "--load", tmp_path / "run")
    argv += words("--metrics-file", rows := tmp_path / "elastic")
    (tmp_path / "held.py").write_text(SCRIPT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def node(ranks, is_host=0):
        settings = f"is_host={is_host},last_call_timeout=5,keep_alive_interval=1,keep_alive_max_attempt=8"
        launch = f"""-m torch.distributed.run --nnodes 1:3 --max-restarts 5 --nproc-per-node {ranks} --rdzv-id job
            --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1 --rdzv-conf {settings}"""
        command = [sys.executable, *words(launch, tmp_path / "held.py"), *argv]
        launcher = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
        nodes.callback(kill, launcher)
        return launcher

    def wait_for_save(iteration):
        while not (tmp_path / f"run/iter_{iteration:07d}").exists():
            assert first.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.2)

    with (tmp_path / "log").open("w") as log, ExitStack() as nodes:
        first, second = node(1, is_host=1), node(1)
        wait_for_save(3)
        kill(second)
        wait_for_save(6)
        third = node(2)
        assert (first.wait(), third.wait()) == (0, 0), (tmp_path / "log").read_text()
    assert [layout["world_size"] for layout in metrics(tmp_path / "run/runs.jsonl", "layout")][-3:] == [2, 1, 3]
    losses = dict(zip(metrics(rows, "iteration"), metrics(rows, "loss"), strict=True))
    assert list(losses.values()) == pytest.approx(metrics(tmp_path / "unbroken", "loss"), rel=1e-5)
