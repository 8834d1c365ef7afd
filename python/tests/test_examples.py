"""The programs in examples/, started as their docstrings say."""

import json
import os
import re
import signal
import socket
import sys

import pytest
from support import LOOPBACK, PARAMESH, ROOT, output, started, until

import paramesh

pytest.importorskip("torch")

RUN = [*PARAMESH, "run", "--workers=2", "--partitions=16", "--heartbeat-timeout=60s"]


@pytest.fixture(scope="module")
def ratings(request):
    return request.config.getoption("--ratings")


@pytest.fixture(scope="module")
def factorization(ratings):
    return ["--", sys.executable, ROOT / "examples/matrix_factorization.py", *([ratings] if ratings else [])]


@pytest.fixture(scope="module")
def undisturbed(factorization):
    return json.loads(output([*RUN, "--servers=1", *factorization]))


def read_until(process, pattern):
    return next(match for line in process.stderr if (match := re.search(pattern, line)))


def admin_of(process):
    return paramesh.Admin(read_until(process, r"the scheduler is at ([\d.:]+)")[1])


def test_the_factorization_learns(undisturbed, ratings):
    # Guessing the mean gives 1.87 on MovieTweetings, and 1.0 on the made-up ratings.
    assert undisturbed["rmse"] <= (1.55 if ratings else 0.6)


def test_the_factorization_ends_with_the_same_bits_when_a_server_is_killed(factorization, undisturbed):
    with started([*RUN, "--servers=3", "--replicas=2", *factorization]) as process:
        server = next(node["pid"] for node in admin_of(process).wait()["nodes"] if node["role"] == "server")
        read_until(process, "finished epoch 1 ")
        os.kill(server, signal.SIGKILL)
        out, errors = process.communicate()
    assert process.returncode == 0 and re.search(r"server-\d died", errors), errors
    assert json.loads(out) == undisturbed


def test_the_factorization_ends_with_the_same_bits_when_killed_and_resumed(factorization, undisturbed, tmp_path):
    flags = ["--checkpoint", tmp_path / "saved", "--checkpoint-every=200ms", "--resume", *factorization]
    # The same steps, with more to follow, so that it cannot end before it is killed.
    with started([*RUN, "--servers=2", *flags, "--epochs=10000"], TMPDIR=str(tmp_path)) as process:
        admin = admin_of(process)
        until(lambda: admin.status()["checkpoint"])
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    resumed = json.loads(output([*RUN, "--servers=3", *flags]))
    assert 0 < resumed["first_step"] < resumed["steps"]
    assert resumed | {"first_step": 0} == undisturbed


def test_the_ranker_learns_from_a_file(tmp_path):
    rows = [f"{number % 7},city-{number % 11},{'yes' if number % 11 > 4 else 'no'}\n" for number in range(4000)]
    (tmp_path / "clicks.csv").write_text("age,city,clicked\n" + "".join(rows))
    command = [*RUN, "--servers=2", "--", sys.executable, ROOT / "examples/ranker.py", tmp_path / "clicks.csv"]
    assert json.loads(output(command))["auc"] > 0.99


def test_the_ranker_learns_beside_ddp_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    out = output([*torchrun, "--nproc-per-node=2", ROOT / "examples/ranker_ddp.py"], GLOO_SOCKET_IFNAME=LOOPBACK)
    # The dense features alone give 0.7.
    assert json.loads(out)["auc"] > 0.78
