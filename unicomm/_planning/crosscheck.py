"""UNICOMM_CHECK=1: the comparisons that cost a round trip between hosts, or between processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._contracts.backend import Call, Runner
from .._contracts.errors import MismatchError, unequal_sizes
from .._transport.peers import Peers


def after(check: Callable[[], None], runner: Runner) -> Runner:
    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        check()
        runner(inputs, outputs)

    return run


def compare_sizes(peers: Peers, call: Call) -> None:
    """Collective: whether each rank of an exchange sends what its peers expect."""
    routes = call.params["routes"]
    mine = [
        [[getattr(route, side)[peer].nbytes for route in routes] for peer in range(peers.size)]
        for side in ("send", "recv")
    ]
    tables = peers.gather(mine)
    for source, (sends, _) in enumerate(tables):
        for target, (_, recvs) in enumerate(tables):
            if sends[target] != recvs[source]:
                sender, receiver = peers.names[source], peers.names[target]
                raise unequal_sizes(sender, sum(sends[target]), receiver, sum(recvs[source]))


def compare_message(pair: Peers, op: str, text: str) -> None:
    """Collective for the two ranks of a device message, so a send waits for its receive."""
    calls = pair.gather([op, text])
    if calls[0][0] == calls[1][0] or calls[0][1] != calls[1][1]:
        lines = (f"\n  rank {r}: {c[0]}({c[1]})" for r, c in zip(pair.names, calls, strict=True))
        raise MismatchError(f"ranks disagree on a message:{''.join(lines)}", pair.names)
