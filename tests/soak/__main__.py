"""Trains a real cluster through random kills, pauses, network cuts, rescales and checkpoints.

It fails if a counter is not exact, a bit differs from an undisturbed run's, the cluster hangs, memory or open files
grow, or there are too few faults. It needs root, iproute2 and nftables. From the repository's root:

    python -m tests.soak --duration 30m
"""

import argparse
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import paramesh

from . import Failure
from .checks import finish
from .cluster import Cluster
from .faults import Faults
from .flatness import WATCHED, Flatness

FEWEST_FAULTS_AN_HOUR = 400
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def duration(text: str) -> float:
    """Returns the seconds in a text such as `90s`, `30m` or `1.5h`."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smh])", text)) or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 90s, 30m or 1.5h")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]]


def soak(cluster: Cluster, seconds: float, seed: int) -> dict[str, Any]:
    """Runs faults for this long, checks everything, and returns the summary."""
    kinds, flatness = Counter[str](), Flatness()
    print(f"seed {seed}, logs in {cluster.directory}; MiB/open files are of {', '.join(WATCHED)}", file=sys.stderr)
    cluster.wait_until_whole()
    # A process's first checkpoint opens files that stay open, which is warming up and not growth.
    cluster.save()
    began = time.monotonic()
    flatness.sample(cluster)
    for kind, fault, node in Faults(cluster, seed):
        kinds[kind] += 1
        print(f"{time.strftime('%T', time.gmtime())} {kinds.total():4} {kind:21}{node:10}", end="", file=sys.stderr)
        sys.stderr.flush()
        try:
            fault(node)
            step = cluster.wait_until_whole()
            print(f"step {step:<7}{flatness.sample(cluster)}", end="", file=sys.stderr)
        finally:
            print(file=sys.stderr)
        if time.monotonic() - began >= seconds:
            break
    summary = {"seed": seed, "seconds": round(time.monotonic() - began), "faults": kinds.total(), **finish(cluster)}
    # In a short run, one slow fault would decide the rate.
    if seconds >= 300 and kinds.total() < (fewest := int(seconds * FEWEST_FAULTS_AN_HOUR / 3600)):
        raise Failure(f"recovery was so slow that there were {kinds.total()} faults, and not {fewest}")
    return summary | {"faults_by_kind": dict(sorted(kinds.items())), "early_and_late": flatness.check()}


def describe(summary: dict[str, Any]) -> str:
    """Returns the summary as text."""
    lines = ["passed: {faults} faults in {seconds}s with seed {seed}".format_map(summary)]
    lines += [f"  {kind:22}{count:4}" for kind, count in summary["faults_by_kind"].items()]
    lines += ["{steps} steps with equal bits, {counted} increments counted exactly".format_map(summary)]
    lines += [f"longest stall {summary['longest_stall_seconds']}s; from early to late:"]
    for node, measures in summary["early_and_late"].items():
        figures = *measures["memory_mib"], *measures["open_files"]
        lines += ["  {:11}{:.1f} to {:.1f} MiB, {:g} to {:g} open files".format(node, *figures)]
    return "\n".join(lines)


def handle_signals(handler: Any) -> None:
    """Sets what Ctrl-C, SIGTERM and a hangup do."""
    for number in SIGNALS:
        signal.signal(number, handler)


def interrupt(number: int, _frame: object) -> None:
    """Ends the run by way of its cleanup, which a second signal cannot cut short."""
    handle_signals(signal.SIG_IGN)
    raise Failure(f"interrupted by {signal.Signals(number).name}")


def main() -> None:
    """Runs the command."""
    parser = argparse.ArgumentParser(
        "python -m tests.soak", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--duration", type=duration, default="30m", help="how long faults go on (default: 30m)")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="picks the faults (default: random)")
    parser.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    options = parser.parse_args()
    # Settings that are meant for another cluster must not reach this one.
    for name in [name for name in os.environ if name.startswith("PARAMESH_") and name != "PARAMESH_LOG"]:
        del os.environ[name]
    os.environ["PARAMESH_TOKEN"] = secrets.token_hex(32)
    directory = Path(tempfile.mkdtemp(prefix="paramesh-soak-"))
    handle_signals(interrupt)
    try:
        with ExitStack() as cleanup:
            try:
                summary = soak(Cluster(directory, cleanup), options.duration, options.seed)
            finally:
                handle_signals(signal.SIG_IGN)
    except (Failure, paramesh.Error, subprocess.TimeoutExpired, OSError) as error:
        if any(directory.iterdir()):
            sys.exit(f"soak failed: {error} (seed {options.seed}, logs in {directory})")
        directory.rmdir()
        sys.exit(f"soak failed: {error}")
    shutil.rmtree(directory)
    print(json.dumps(summary) if options.json else describe(summary))


if __name__ == "__main__":
    main()
