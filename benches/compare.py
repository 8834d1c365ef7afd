"""Runs `paramesh bench` beside a yardstick in interleaved rounds, and prints the medians.

    python3 benches/compare.py target/release/paramesh YARDSTICK [WORKLOAD...]

YARDSTICK is a program that takes `WORKLOAD SECONDS` and prints a line of JSON with a `value`. A workload may also be
`OURS/OURS`, each with its flags, to compare two of Paramesh's own: "sparse16 --replicas 2/sparse16".
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

ROUNDS = 5
SECONDS = "1"
# A round in which the host took more than this share of the time says more about the host.
MOST_STOLEN = 0.05


def value(command: list[str]) -> float:
    """Runs a benchmark, and returns its figure."""
    return float(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["value"])


def stolen_and_total_ticks() -> tuple[int, int]:
    """Returns the CPU time that the host has taken since boot, and all CPU time."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[7], sum(ticks)


def compare(ours: list[str], theirs: list[str]) -> list[tuple[float, float]]:
    """Returns both figures of each quiet round."""
    rounds: list[tuple[float, float]] = []
    for _ in range(4 * ROUNDS):
        stolen, total = stolen_and_total_ticks()
        pair = value(ours), value(theirs)
        stolen_after, total_after = stolen_and_total_ticks()
        if stolen_after - stolen <= MOST_STOLEN * (total_after - total):
            rounds.append(pair)
        if len(rounds) == ROUNDS:
            return rounds
    sys.exit("the host is too crowded to measure on")


def main() -> None:
    """Prints a line for each workload."""
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    paramesh, yardstick, *workloads = sys.argv[1:]
    bench = [paramesh, "bench", "--json", "--seconds", SECONDS, "--workload"]
    print(f"{'workload':36}{'ours':>10}{'beside':>10}{'ratio':>8}  range")
    for workload in workloads or ["sparse16", "sparse64", "dense", "latency", "memory"]:
        ours, _, other = workload.partition("/")
        rounds = compare(bench + ours.split(), bench + other.split() if other else [yardstick, ours, SECONDS])
        ratios = [first / second for first, second in rounds]
        first, second = (statistics.median(column) for column in zip(*rounds, strict=True))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{workload:36}{first:10.2f}{second:10.2f}{statistics.median(ratios):8.2f}  {spread}", flush=True)


if __name__ == "__main__":
    main()
