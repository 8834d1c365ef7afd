"""The `sparse16` workload of `paramesh bench`, driven from numpy.

One step pulls 16,384 distinct rows of 16 floats, with random 64-bit ids, and pushes their gradients to asynchronous
Adagrad. As there, the server has a process of its own, and the pulled values are checked.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np

import paramesh

DIM, BATCH, BATCHES = 16, 16_384, 64
LR, EPS = 0.05, 1e-10
WARM_UP_SECONDS = 0.3


@contextlib.contextmanager
def node(*arguments: str) -> Iterator[str]:
    """Runs a scheduler or a server until the block ends, and gives its address."""
    with subprocess.Popen([sys.executable, "-m", "paramesh", *arguments], stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())["listen"]
        finally:
            process.kill()


def first_values(ids: np.ndarray) -> np.ndarray:
    """Returns the rows that the table is filled with."""
    return (ids >> 48).astype(np.float32)[:, None] / 65_536 - np.arange(DIM, dtype=np.float32) / 64


def verify(table: paramesh.Table, batches: list[np.ndarray], gradient: np.ndarray, steps: int) -> None:
    """Replays every push for a sample of the ids. The arithmetic is exactly rounded, so the bits must match."""
    sample = np.unique([batch[:: len(batch) // 4 + 1] for batch in batches])
    hits = [np.intersect1d(sample, batch, return_indices=True)[1:] for batch in batches]
    weights = first_values(sample)
    squares = np.zeros_like(weights)
    for step in range(steps):
        rows, places = hits[step % BATCHES]
        squares[rows] += gradient[places] * gradient[places]
        weights[rows] -= LR * gradient[places] / (np.sqrt(squares[rows]) + EPS)
    if not np.array_equal(table.pull(sample), weights):
        raise SystemExit("error: the pulled rows are wrong")


def measure(job: paramesh.Job, rows: int, seconds: float) -> float:
    """Returns the steps per second."""
    random = np.random.default_rng(0)
    ids = random.integers(2**64, size=rows, dtype=np.uint64)
    table = job.table("table", dim=DIM, optimizer=paramesh.Adagrad(LR, eps=EPS))
    for part in np.split(ids, range(BATCH, rows, BATCH)):
        table.assign(part, first_values(part))
    batches = [random.choice(ids, min(BATCH, rows), replace=False) for _ in range(BATCHES)]
    gradient = random.uniform(-1, 1, (len(batches[0]), DIM)).astype(np.float32)

    steps = 0
    for duration in (0, WARM_UP_SECONDS, seconds):
        first, start = steps, time.perf_counter()
        while steps == first or time.perf_counter() - start < duration:
            table.pull(batches[steps % BATCHES])
            table.push(batches[steps % BATCHES], gradient)
            steps += 1
    rate = (steps - first) / (time.perf_counter() - start)
    verify(table, batches, gradient, steps)
    return rate


def main() -> None:
    """Starts a cluster, measures, and prints the result."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to measure for")
    parser.add_argument("--rows", type=int, default=2_000_000, help="rows in the table")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    if not (args.seconds > 0 and args.rows > 0):
        parser.error("--seconds and --rows must be above 0")

    with (
        node("scheduler", "--listen=127.0.0.1:0", "--servers=1", "--workers=1") as scheduler,
        node("server", f"--scheduler={scheduler}"),
        paramesh.connect(scheduler, rank=0) as job,
    ):
        value = round(measure(job, args.rows, args.seconds), 4)
    result = {"system": "paramesh-numpy", "workload": "sparse16", "value": value, "unit": "steps/s"}
    print(json.dumps(result) if args.json else f"sparse16 {value:10.2f} steps/s")


if __name__ == "__main__":
    main()
