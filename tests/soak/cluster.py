"""The processes of the cluster, and waiting for them."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import paramesh

from . import Failure
from .network import Network, run

PARAMESH = [sys.executable, "-m", "paramesh"]
SERVERS = [f"server-{number}" for number in range(5)]
FEWEST_SERVERS = 3
WORKERS = ["worker-0", "worker-1"]
HEARTBEAT_SECONDS = 2
DEADLINE_SECONDS = 60


class Cluster:
    """Starts a scheduler, servers and workers, with their logs and state in `directory`. `cleanup` kills them."""

    def __init__(self, directory: Path, cleanup: ExitStack) -> None:
        self.directory, self.checkpoints = directory, directory / "checkpoints"
        self.network = Network(["scheduler", *SERVERS, *WORKERS], cleanup)
        self.address = f"{self.network.hosts['scheduler']}:7400"
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        cleanup.callback(self.kill_all)
        for node in ["scheduler", *SERVERS[:FEWEST_SERVERS], *WORKERS]:
            self.start(node)
        self.admin = paramesh.Admin(self.address, timeout=5 * HEARTBEAT_SECONDS)

    @property
    def servers(self) -> list[str]:
        """The servers that are running."""
        return [node for node in SERVERS if node in self.processes]

    def start(self, node: str) -> None:
        """Starts a node in its namespace."""
        if node == "scheduler":
            flags = f"--listen={self.address} --servers={FEWEST_SERVERS} --workers={len(WORKERS)} --replicas=2"
            command = [*PARAMESH, "scheduler", *flags.split(), f"--heartbeat-timeout={HEARTBEAT_SECONDS}s"]
            command += [f"--state={self.directory / 'state'}", f"--checkpoint={self.checkpoints}"]
        elif node in SERVERS:
            flags = f"--scheduler={self.address} --listen={self.network.hosts[node]}:7500 --node-id={node}"
            command = [*PARAMESH, "server", *flags.split()]
        else:
            command = [
                sys.executable,
                "-m",
                "tests.soak.worker",
                self.address,
                str(WORKERS.index(node)),
                str(self.directory),
            ]
        with (self.directory / f"{node}.log").open("a") as log:
            # No node outlives this process, even if it is killed.
            command = [*self.network.inside(node), "setpriv", "--pdeathsig=KILL", *command]
            self.processes[node] = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def kill(self, node: str) -> None:
        """Ends a node with SIGKILL."""
        self.processes[node].kill()
        self.processes.pop(node).wait()

    def kill_all(self) -> None:
        """Ends every node."""
        for node in list(self.processes):
            self.kill(node)

    def command(self, *words: str) -> Any:
        """Runs a `paramesh` command on the cluster, and returns its JSON."""
        return json.loads(run(*PARAMESH, *words, f"--scheduler={self.address}", "--json", timeout=DEADLINE_SECONDS))

    def save(self) -> int:
        """Takes a checkpoint, and returns its step. Old ones are removed, since this is the scheduler's own URL."""
        return int(self.command("save", str(self.checkpoints))["step"])

    def until(self, obstacle: Callable[[], str | None], leaving: list[str]) -> None:
        """Waits until `obstacle` names none. Only the nodes that are `leaving` may exit meanwhile, and with 0."""
        deadline = time.monotonic() + DEADLINE_SECONDS
        while True:
            for node, process in list(self.processes.items()):
                if (code := process.poll()) == 0 and node in leaving:
                    del self.processes[node]
                elif code is not None:
                    last_line = (self.directory / f"{node}.log").read_text().strip().rpartition("\n")[2]
                    raise Failure(f"{node} exited with {code}: {last_line}")
            if not (cause := obstacle()):
                return
            if time.monotonic() > deadline:
                raise Failure(f"hang: after {DEADLINE_SECONDS}s, {cause}")
            time.sleep(0.1)

    def wait_for_exit(self, *nodes: str) -> None:
        """Waits until these nodes have exited with 0."""
        self.until(lambda: next((f"{node} still runs" for node in nodes if node in self.processes), None), list(nodes))

    def wait_until_whole(self) -> int:
        """Waits until the cluster has been whole for a second and ten steps, and returns its step."""
        # A fault can show late, and the next one must not overlap it.
        since: tuple[float, int] | None = None

        def obstacle() -> str | None:
            nonlocal since
            try:
                status = self.admin.status()
                damage = self.damage(status)
            except paramesh.Timeout as error:
                damage = str(error)
            if damage:
                since = None
                return damage
            since = since or (time.monotonic(), status["step"])
            steady = time.monotonic() >= since[0] + 1 and status["step"] >= since[1] + 10
            return None if steady else f"training stands at step {status['step']}: {status['waiting']}"

        self.until(obstacle, [])
        return int(self.admin.status()["step"])

    def damage(self, status: dict[str, Any]) -> str | None:
        """Says what keeps the cluster from being whole, if anything does."""
        attempts = {node["id"]: node["attempt"] for node in status["nodes"]} | {
            "scheduler": status["scheduler_attempt"]
        }
        if panicked := [node for node, attempt in attempts.items() if attempt > 1]:
            raise Failure(f"an actor of {panicked[0]} panicked")
        alive = {node["pid"] for node in status["nodes"] if node["standing"] == "alive"}
        absent = [node for node in self.servers + WORKERS if self.processes[node].pid not in alive]
        counts = {name: status[name] for name in ("moving", "under_replicated", "lost")}
        if status["state"] == "ready" and not absent and not any(counts.values()):
            return None
        return (
            f"the state is {status['state']}, with partitions {counts} and absent nodes {absent}: {status['waiting']}"
        )
