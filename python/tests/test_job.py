import http.client
import json
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import standing, together, until

import paramesh

TORCHRUN = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def counter(job, **settings):
    return job.table("counter", dim=1, optimizer=paramesh.SGD(lr=1), **settings)


@pytest.mark.parametrize(("reduce", "expected"), [("sum", -4), ("mean", -2)])
def test_a_synchronous_pull_waits_for_every_worker(pair, reduce, expected):
    first, second = (counter(job, consistency="sync", reduce=reduce) for job in pair)
    first.push([1], [[1]])
    pair[0].step()
    with pytest.raises(paramesh.Timeout):
        first.pull([1], timeout=0.1)
    pending = first.start_pull([1])
    with pytest.raises(paramesh.Timeout, match="still under way"):
        pending.wait(timeout=0.01)
    second.push([1], [[3]])
    pair[1].step()
    assert pending.wait() == expected
    assert [(job.rank, job.world_size, job.clock) for job in pair] == [(0, 2, 1), (1, 2, 1)]


def test_a_barrier_waits_for_all_and_frees_the_gil(pair):
    with pytest.raises(paramesh.Timeout, match="worker 1"):
        pair[0].barrier(timeout=0.1)

    def work(job):
        table = counter(job)
        table.start_push([1], [[1]])
        job.barrier()
        return table.pull(1).item()

    assert together(work, pair) == [-2, -2]


def test_leases_share_out_every_piece(pair):
    first, second = together(lambda job: list(job.leases("files", 20)), pair)
    assert sorted(first + second) == list(range(20))


def test_an_observer_reads_and_cannot_write(job):
    counter(job).push([1], [[1]])
    with paramesh.connect(job.cluster.address, role="observer") as observer:
        assert observer.pull({"counter": 1})["counter"] == -1
        with pytest.raises(paramesh.Refused, match="observer"):
            observer.table("counter").push([1], [[1]])


@pytest.mark.parametrize(
    ("environment", "rank"), [(TORCHRUN | {"RANK": "1"}, 1), (TORCHRUN | {"RANK": "0", "PARAMESH_RANK": "1"}, 1)]
)
def test_settings_default_from_the_environment(monkeypatch, environment, rank):
    for name, value in (environment | {"PARAMESH_JOB": "ads", "PARAMESH_SERVERS": "3"}).items():
        monkeypatch.setenv(name, value)
    with paramesh.local(workers=2, partitions=8) as first:
        monkeypatch.setenv("PARAMESH_SCHEDULER", first.cluster.address)
        with paramesh.connect() as second:
            status = paramesh.Admin().wait()
            assert (second.rank, status["job"], len(status["nodes"])) == (rank, "ads", 5)


def test_a_connection_that_cannot_be_made_says_why(cluster, monkeypatch):
    with pytest.raises(ValueError, match="PARAMESH_SCHEDULER"):
        paramesh.connect()
    with pytest.raises(paramesh.Error, match="other"):
        paramesh.connect(cluster.address, job="other")
    with pytest.raises(paramesh.Timeout, match=cluster.address):
        paramesh.connect(cluster.address, rank=0, timeout=0.2)
    monkeypatch.setenv("PARAMESH_RANK", "first")
    with pytest.raises(ValueError, match="PARAMESH_RANK"):
        paramesh.connect(cluster.address)


def test_a_cluster_with_a_token_admits_only_those_who_know_it():
    with paramesh.local(token="a long random secret", partitions=8) as job:
        counter(job).push([1], [[1]])
        with pytest.raises(paramesh.Error, match="token"):
            paramesh.connect(job.cluster.address, role="observer", token="another random secret")
        with paramesh.connect(job.cluster.address, role="observer", token="a long random secret") as observer:
            assert observer.table("counter").pull(1) == -1
        job.cluster.admin.wait()
        assert job.cluster.admin.stacks("server-0")["actors"]


def test_a_checkpoint_resumes_on_another_number_of_servers(pair, tmp_path):
    def declare(job):
        settings = {"optimizer": paramesh.Adam(0.1), "consistency": "sync"}
        return job.table("items", dim=2, **settings), job.tensor("w", init=np.ones((2, 3)), **settings)

    def step(job, items, weights):
        job.push({items: ([5, -1], [[1, 2], [3, job.clock]]), weights: np.full((2, 3), job.clock)})
        job.step()
        return [values.tolist() for values in job.pull({items: [-1, 5], weights: None}).values()]

    def first_run(job):
        handles = declare(job)
        assert job.resume(tmp_path) is None
        saved = step(job, *handles)
        assert job.save(tmp_path, state={"rank": job.rank}).step == 1
        return saved, step(job, *handles)

    def second_run(job):
        with job:
            handles, resumed = declare(job), job.resume(tmp_path)
            assert (job.clock, resumed.step, resumed.state) == (1, 1, {"rank": job.rank})
            assert resumed.states == {0: {"rank": 0}, 1: {"rank": 1}}
            return step(job, *handles)

    saved, expected = together(first_run, pair)[0]
    with paramesh.LocalCluster(servers=3, workers=2, partitions=8) as other:
        assert together(second_run, [other.connect(0), other.connect(1)]) == [expected] * 2

    loaded = paramesh.load(tmp_path)
    assert (loaded["items"][0].tolist(), loaded["w"][0]) == ([-1, 5], None)
    assert [loaded[name][1].tolist() for name in ("items", "w")] == saved
    assert list(paramesh.load(tmp_path, tables=["w"])) == ["w"]
    paramesh.export(tmp_path, tmp_path / "model.safetensors")
    with open(tmp_path / "model.safetensors", "rb") as file:
        header = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
    assert header["items.values"]["shape"] == [2, 2]


def test_a_restore_warm_starts_a_changed_model(job, tmp_path):
    with pytest.raises(paramesh.Refused, match="no complete checkpoint"):
        paramesh.load(tmp_path)
    table = counter(job)
    table.push([1], [[1]])
    job.save(tmp_path)
    table.push([1], [[1]])
    with pytest.raises(paramesh.Refused):
        job.restore(tmp_path)
    assert job.restore(tmp_path, force=True).state is None
    assert table.pull(1) == -1
    job.drop_table("counter")
    table = job.table("counter", dim=1, optimizer=paramesh.Adam())
    job.restore(tmp_path, tables=["counter"], weights_only=True)
    assert table.pull(1) == -1


def test_timed_checkpoints_are_taken(job, tmp_path):
    counter(job).push([1], [[1]])
    job.checkpoint_every(tmp_path, 0.1, keep=1000)
    assert paramesh.load(until(lambda: job.status()["checkpoint"]))["counter"][1] == -1


def test_rows_survive_a_lost_server_and_scaling(tmp_path):
    with paramesh.local(servers=3, replicas=2, partitions=8) as job:
        table, admin = counter(job), job.cluster.admin
        table.push(range(1000), np.ones((1000, 1)))
        job.cluster.kill_server("server-0")
        table.push(range(1000), np.ones((1000, 1)))
        admin.wait()
        admin.scale_out(3)
        admin.wait()
        admin.scale_in("server-1")
        until(lambda: all(node["id"] != "server-1" or not node["alive"] for node in admin.wait()["nodes"]))
        assert_array_equal(table.pull(range(1000)), np.full((1000, 1), -2))
        assert len(paramesh.load(admin.save(tmp_path).url)["counter"][0]) == 1000


def test_losing_the_only_copy_is_an_error(job):
    table = counter(job)
    table.push(range(100), np.ones((100, 1)))
    job.cluster.kill_server("server-0")
    with pytest.raises(paramesh.DataLost, match="partition"):
        table.pull(range(100))


def test_an_evicted_worker_hears_of_it(cluster, pair):
    table = counter(pair[1])
    (node,) = [node for node in cluster.admin.wait()["nodes"] if (node["role"], node["rank"]) == ("worker", 1)]
    cluster.admin.evict(node["id"])
    with pytest.raises(paramesh.Evicted):
        until(lambda: pair[1].barrier())
    with pytest.raises(paramesh.Evicted):
        table.pull([1])


def test_a_worker_finishes_when_its_last_handle_is_collected(cluster, pair):
    table = counter(pair.pop())
    assert table.pull(1) == 0
    del table
    until(lambda: standing(cluster, 1) == "finished")


def test_a_job_that_has_left_takes_no_calls(pair):
    table = counter(pair[0])
    pair[0].finish()
    pair[0].finish()
    with pytest.raises(paramesh.Error, match="has left"):
        table.pull([1])


def test_a_local_cluster_serves_metrics_only_when_asked():
    with paramesh.LocalCluster() as quiet, paramesh.LocalCluster(http="127.0.0.1:0") as cluster:
        assert quiet.http_address is None
        connection = http.client.HTTPConnection(cluster.http_address)
        connection.request("GET", "/metrics")
        assert b"paramesh_restarts_total 0" in connection.getresponse().read()
