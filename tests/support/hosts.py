"""Two hosts on one machine: network namespaces joined by a link that can be slowed or cut.

They share a hostname and a file system, so they are also ranks that only seem to be neighbours.
"""

import os
import subprocess
import sys
from pathlib import Path

from jobs import free_port, wait_until
from unicomm._tools import mpiexec

ADDRESSES = ("10.77.0.1", "10.77.0.2")
INTERFACE = "wire0"
SEGMENT_BYTES = 1448
PORT = 29500  # each test has the namespaces to itself


class Hosts:
    def __init__(self):
        self._holders = []
        try:
            self._hold("unshare", "--user", "--map-root-user", "--net")
            self._hold(*self.on(0), "unshare", "--net")
            peer = f"peer name {INTERFACE} netns {self._holders[1].pid}"
            self._run(0, f"ip link add {INTERFACE} type veth {peer}")
            for host, address in enumerate(ADDRESSES):
                self._run(host, f"ip address add {address}/24 dev {INTERFACE}")
                self._run(host, "ip link set lo up")
                self._run(host, f"ip link set {INTERFACE} addrgenmode none")
                self._run(host, f"ip link set {INTERFACE} up")
            for host in range(2):  # MPI skips an interface until the kernel has noticed its carrier
                show = f"ip link show {INTERFACE}"
                wait_until(lambda host=host, show=show: b"state UP" in self._run(host, show))
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for holder in self._holders:
            holder.communicate()

    def on(self, host):
        """The words that make a command run on a host."""
        target = f"--target={self._holders[host].pid}"
        return ["nsenter", target, "--user", "--net", "--preserve-credentials"]

    def cut(self):
        """Packets vanish, and neither side is told."""
        for host, address in enumerate(reversed(ADDRESSES)):
            nobody = "lladdr 02:00:00:00:00:00 nud permanent"
            self._run(host, f"ip neighbour replace {address} {nobody} dev {INTERFACE}")

    def limit(self, megabits):
        for host in range(2):
            shape = f"rate {megabits}mbit burst 256k latency 100ms"
            self._run(host, f"tc qdisc replace dev {INTERFACE} root tbf {shape}")

    def bytes_sent(self, host):
        table = Path(f"/proc/{self._holders[host].pid}/net/dev").read_text()
        return int(table.partition(f"{INTERFACE}:")[2].split()[8])

    def bytes_resent(self, host):
        """At most. On a busy machine, TCP takes late segments for lost ones."""
        lines = Path(f"/proc/{self._holders[host].pid}/net/snmp").read_text().splitlines()
        names, counts = (line.split() for line in lines if line.startswith("Tcp:"))
        return int(counts[names.index("RetransSegs")]) * SEGMENT_BYTES

    def variables(self, store, rank, size):
        """What a launcher of that framework gives a rank. Rank 0 must be on host 0."""
        common = {"GLOO_SOCKET_IFNAME": INTERFACE}
        if store == "paddle":
            numbers = {"PADDLE_TRAINER_ID": rank, "PADDLE_TRAINERS_NUM": size}
            own = {**numbers, "PADDLE_LOCAL_SIZE": 1, "PADDLE_MASTER": f"{ADDRESSES[0]}:{PORT}"}
        else:
            own = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": ADDRESSES[0]}
            own["MASTER_PORT"] = PORT
        return {name: str(value) for name, value in (common | own).items()}

    def mpiexec(self, layout, folder):
        """MPICH's launcher, for ranks on the hosts of `layout`. A script stands in for ssh."""
        cases = "".join(
            f'{address}) shift; exec nsenter --target={holder.pid} --net sh -c "$*";;\n'
            for holder, address in zip(self._holders, ADDRESSES, strict=True)
        )
        shell = Path(folder, "remote-shell")
        shell.write_text(f'#!/bin/sh\ncase "$1" in\n{cases}esac\n')
        shell.chmod(0o755)
        where = ",".join(f"{ADDRESSES[host]}:1" for host in layout)
        options = f"-launcher rsh -iface {INTERFACE} -hosts {where} -n {len(layout)}".split()
        # UCX would notice that the hosts are one machine, and bypass the link.
        options += ["-genv", "MPIR_CVAR_CH4_NETMOD", "ofi", "-genv", "FI_PROVIDER", "tcp"]
        options += f"-genv FI_TCP_IFACE {INTERFACE}".split()
        program = mpiexec.find(2).command[0]
        return [*self.on(0), program, "-launcher-exec", str(shell), *options, sys.executable]

    def _hold(self, *command):
        """A namespace lives as long as this process, which ends when its input closes."""
        holder = subprocess.Popen(
            [*command, "sh", "-c", "echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holders.append(holder)
        assert holder.stdout.readline(), "these tests need to create user and network namespaces"

    def _run(self, host, command):
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        return subprocess.check_output([*self.on(host), *command.split()], env={"PATH": path})


class PretendedHosts:
    """For GPU machines, which often forbid namespaces. Ranks put PRETENDED_HOST for their place."""

    def __init__(self, layout):
        self._layout, self._port = layout, free_port()

    def on(self, host):
        return []

    def variables(self, store, rank, size):
        own = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": 1}
        own |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self._port}
        own |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
        own |= {"PRETENDED_HOST": self._layout[rank], "NCCL_HOSTID": f"{self._port}-{rank}"}
        return {name: str(value) for name, value in own.items()}
