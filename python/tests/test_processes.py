"""What a whole interpreter does: starting, forking, being interrupted, and exiting."""

import json
import signal
import sys
from pathlib import Path

import pytest
from support import PARAMESH, ROOT, is_listening, output, python, standing, started, until

import paramesh


def test_importing_paramesh_does_not_import_torch():
    assert output(python("import sys, paramesh; print('torch' in sys.modules)")) == "False\n"


def test_the_wheel_provides_the_command():
    command = Path(sys.executable).with_name("paramesh")
    assert output([command, "--version"]) == f"paramesh {paramesh.__version__}\n"
    with started([command, "nonsense"]) as process:
        assert process.wait() == 2


def test_paramesh_run_starts_workers_that_find_the_cluster():
    worker = python("""
        import paramesh
        with paramesh.connect() as job:
            total = job.tensor("total", shape=(), optimizer=paramesh.SGD(1), consistency="sync")
            total.push(job.rank + 1)
            job.step()
            if job.rank == 1:
                print(total.pull())
    """)
    assert output([*PARAMESH, "run", "--servers=2", "--workers=2", "--job=ads", "--", *worker]) == "-3.0\n"


ENDINGS = {
    "job = paramesh.connect()": "finished",
    "paramesh.connect()": "finished",
    "with paramesh.connect(): pass": "finished",
    "with paramesh.connect(): sys.exit(0)": "finished",
    "with paramesh.connect(): sys.exit(3)": "dead",
    "with paramesh.connect(): 1 / 0": "dead",
    "job = paramesh.connect(); 1 / 0": "dead",
    "def main():\n job = paramesh.connect(); 1 / 0\nmain()": "dead",
    "job = paramesh.connect(); raise KeyboardInterrupt": "dead",
    "job = paramesh.connect(); threading.Thread(target=job.barrier, daemon=True).start()": "finished",
}


@pytest.mark.parametrize(("program", "expected"), ENDINGS.items())
def test_a_worker_that_exits_by_exception_is_lost(cluster, program, expected):
    source = python(f"import paramesh, sys, threading\n{program}")
    with cluster.connect(0), started(source, PARAMESH_SCHEDULER=cluster.address, PARAMESH_RANK="1") as process:
        assert "paramesh/_" not in process.communicate()[1]
        until(lambda: standing(cluster, 1) not in (None, "alive"))
        assert standing(cluster, 1) in (("finished",) if expected == "finished" else ("dead", "evicted"))


def test_an_evicted_worker_that_exits_says_so_without_a_traceback(cluster):
    source = python("import paramesh\njob = paramesh.connect(node_id='late')\ninput('joined\\n')")
    with cluster.connect(0), started(source, PARAMESH_SCHEDULER=cluster.address, PARAMESH_RANK="1") as process:
        assert process.stdout.readline() == "joined\n"
        cluster.admin.evict("late")
        errors = process.communicate("\n")[1]
        assert "did not end cleanly" in errors
        assert "Traceback" not in errors


@pytest.mark.parametrize(("ending", "code"), [("", 0), ("1 / 0", 1)])
def test_a_local_cluster_ends_with_the_interpreter(ending, code):
    source = f"import paramesh\njob = paramesh.local(servers=2)\nprint(job.cluster.admin.wait()['state'])\n{ending}"
    with started(python(source)) as process:
        assert (process.communicate()[0], process.returncode) == ("ready\n", code)


def test_a_worker_exits_though_its_scheduler_is_gone():
    worker = python("import paramesh\nwith paramesh.connect(): input('joined\\n')")
    with started([*PARAMESH, "scheduler", "--listen=127.0.0.1:0"]) as scheduler:
        address = json.loads(scheduler.stdout.readline())["listen"]
        with (
            started([*PARAMESH, "server"], PARAMESH_SCHEDULER=address),
            started(worker, PARAMESH_SCHEDULER=address) as process,
        ):
            assert process.stdout.readline() == "joined\n"
            scheduler.kill()
            scheduler.wait()
            assert "paramesh.Timeout: timed out: waited 10s for the scheduler" in process.communicate("\n")[1]


def test_closing_a_local_job_closes_its_ports():
    with paramesh.local(servers=2) as job:
        servers = [node["address"] for node in job.cluster.admin.wait()["nodes"] if node["role"] == "server"]
        addresses = [job.cluster.address, *servers]
        assert [is_listening(address) for address in addresses] == [True] * 3
    assert not any(map(is_listening, addresses))


WAITS = ["job.barrier()", "table.pull([1])", "table.start_pull([1]).wait()", "paramesh.connect(empty.address)"]


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_leaves_the_job_usable(wait):
    # The waiting thread frees the GIL only in the call, so the other one cannot raise the signal any sooner.
    source = f"""
        import paramesh, signal, sys, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        empty = paramesh.LocalCluster(workers=2)
        with paramesh.local(workers=2) as job:
            table, other = job.table("t", dim=1, consistency="sync"), job.table("other", dim=1)
            job.step()
            waiting = threading.Event()
            threading.Thread(target=lambda: waiting.wait() and signal.raise_signal(signal.SIGINT)).start()
            sys.setswitchinterval(60)
            try:
                waiting.set()
                {wait}
            except KeyboardInterrupt:
                print("interrupted", other.pull(1))
    """
    assert output(python(source)) == "interrupted [0.]\n"


def test_the_first_native_call_with_an_array_runs_no_python_code_for_ctrl_c_to_land_in():
    source = """
        import paramesh, sys
        inside, entered = [], []
        def watch(frame, event, function):
            if event == "call" and inside:
                entered.append(frame.f_code.co_filename)
            elif type(getattr(function, "__self__", None)).__module__ == "paramesh._native":
                inside.append(function) if event == "c_call" else inside.pop()
        with paramesh.local() as job:
            table = job.table("t", dim=1)
            sys.setprofile(watch)
            table.push([1], table.pull([1]))
            sys.setprofile(None)
        print(entered)
    """
    assert output(python(source)) == "[]\n"


def test_ctrl_c_ends_the_command(cluster):
    with started([*PARAMESH, "server", "--scheduler", cluster.address]) as process:
        process.stdout.readline()
        until(lambda: process.pid in [node["pid"] for node in cluster.admin.status()["nodes"]])
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]


def test_a_forked_child_cannot_use_a_handle_and_does_no_harm():
    source = """
        import os, sys, paramesh
        with paramesh.local() as job:
            table = job.table("t", dim=1, optimizer=paramesh.SGD(1))
            pending = table.start_pull([1])
            if os.fork() == 0:
                for call in (lambda: table.pull([1]), pending.wait, job.step, lambda: len(table)):
                    try:
                        call()
                    except paramesh.Error as error:
                        print("before a fork" in str(error))
                with paramesh.local() as own:
                    print(own.table("t", dim=1).pull(1))
                sys.exit(0)
            assert os.wait()[1] == 0
            table.push([1], [[1]])
            print(table.pull(1))
    """
    assert output(python(source)).split() == ["True"] * 4 + ["[0.]", "[-1.]"]


def test_the_benchmark_runs_and_checks_its_values():
    script = ROOT / "benches/numpy_sparse16.py"
    result = json.loads(output([sys.executable, script, "--rows=20000", "--seconds=0.1", "--json"]))
    assert (result["workload"], result["unit"]) == ("sparse16", "steps/s")
