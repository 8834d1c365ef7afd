"""A network namespace for each node, the bridge between them, and cuts in that bridge."""

import ctypes
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import ExitStack

from . import Failure

CLONE_NEWNET = 0x40000000


def run(*command: str, timeout: float = 60) -> str:
    """Runs a command that must succeed, and returns its output."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, start_new_session=True)
    if done.returncode:
        raise Failure(f"`{' '.join(command)}` failed: {' '.join(done.stderr.split())}")
    return done.stdout


class Network:
    """Joins `nodes` by a bridge, and moves this process into the bridge's namespace. `cleanup` removes it all."""

    def __init__(self, nodes: list[str], cleanup: ExitStack) -> None:
        if os.geteuid() != 0 or not all(map(shutil.which, ["ip", "nft", "setpriv"])):
            raise Failure("it needs root, and ip, nft and setpriv: apt-get install iproute2 nftables util-linux")
        self.prefix = f"soak-{secrets.token_hex(4)}-"
        self.hosts = {node: f"10.77.0.{number}" for number, node in enumerate(["bridge", *nodes], 1)}
        bridge = self.prefix + "bridge"
        for node, host in self.hosts.items():
            space = self.prefix + node
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", space], stderr=subprocess.DEVNULL)
            run("ip", "netns", "add", space)
            if space == bridge:
                run(*f"ip -n {bridge} link add eth0 address 02:00:00:00:00:01 type bridge".split())
            else:
                run(*f"ip -n {bridge} link add {node} up master eth0 type veth peer name eth0 netns {space}".split())
            for setting in (f"address add {host}/24 dev eth0", "link set eth0 up", "link set lo up"):
                run("ip", "-n", space, *setting.split())
        self.nft("add table bridge soak; add chain bridge soak cuts { type filter hook forward priority 0; }")
        with open(f"/run/netns/{bridge}") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
                raise Failure(f"cannot enter {bridge}: {os.strerror(ctypes.get_errno())}")

    def inside(self, node: str) -> list[str]:
        """Returns the words that make a command run in a node's namespace."""
        return ["ip", "netns", "exec", self.prefix + node]

    def nft(self, script: str) -> None:
        """Changes the bridge's rules, all at once."""
        run(*self.inside("bridge"), "nft", script)

    def cut(self, links: Iterable[tuple[str, str]]) -> None:
        """Drops what the first node of each pair sends to the second, and heals all other links."""
        rule = "add rule bridge soak cuts ip saddr {} ip daddr {} drop"
        rules = [rule.format(self.hosts[sender], self.hosts[receiver]) for sender, receiver in links]
        self.nft("; ".join(["flush chain bridge soak cuts", *rules]))
