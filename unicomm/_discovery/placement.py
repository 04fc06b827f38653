"""Which ranks of a job share a host."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._contracts.network import Network


class Placement(NamedTuple):
    """Where the ranks of a group are."""

    network: Network
    #: By rank: its number in the network.
    addresses: list[int]
    #: By rank: its host, which is named by its first rank.
    hosts: list[int]

    def of(self, ranks: Sequence[int]) -> Placement:
        addresses = [self.addresses[rank] for rank in ranks]
        return Placement(self.network, addresses, first_alike([self.hosts[r] for r in ranks]))


def first_alike(values: Sequence[object]) -> list[int]:
    firsts: dict[object, int] = {}
    return [firsts.setdefault(value, index) for index, value in enumerate(values)]


def place() -> str:
    """Equal for processes that can meet on a Unix socket. A hostname says less."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    facts = f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{os.geteuid()}"
    return hashlib.sha256(facts.encode()).hexdigest()[:32]
