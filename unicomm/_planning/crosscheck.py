"""Compares what a device's backend may not: afterwards, or with UNICOMM_CHECK=1 beforehand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._contracts.backend import Call, PointerRunner, Route, Runner
from .._contracts.errors import MismatchError, unequal_sizes
from .._health.history import MESSAGE_OPS, signature
from .._health.ledger import Ledger
from .._transport.peers import Peers


def after(check: Callable[[], None], runner: Runner) -> Runner:
    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        check()
        runner(inputs, outputs)

    return run


def recorded(ledger: Ledger, names: Sequence[int], call: Call, runner: Runner) -> Runner:
    """Has a runner enter its messages, or the sizes of its exchange, for the watchdog."""
    me = names[call.rank]

    def ends(side: str, peer: int) -> tuple[int, int]:
        return (me, names[peer]) if side == "send" else (names[peer], me)

    if call.op in MESSAGE_OPS:
        account = ledger.account("message", *ends(call.op, call.params["peer"]))
        (spec,) = call.inputs or call.outputs
        fingerprint, _ = signature(text := str(spec))

        def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
            account.enter(fingerprint + inputs[-1], text)  # the last input is the message's number
            runner(inputs, outputs)

        return run
    if call.op != "exchange_bytes":
        return runner
    peers = [peer for peer in range(call.size) if peer != call.rank]
    accounts = [
        (ledger.account("exchange", *ends(side, peer)), side, peer)
        for side in MESSAGE_OPS
        for peer in peers
    ]

    def entering(routes: Sequence[Route], runner: Runner) -> Runner:
        entries = []
        for account, side, peer in accounts:
            sizes = tuple([getattr(route, side)[peer].nbytes for route in routes])
            entries.append((account, hash(sizes), f"{sum(sizes)} bytes"))
        function: Any = runner.function if type(runner) is PointerRunner else runner

        def run(*arguments: Any) -> None:
            for account, fingerprint, text in entries:
                account.enter(fingerprint, text)
            function(*arguments)

        return run if function is runner else PointerRunner(call.framework, run)

    first: Any = entering(call.params["routes"], runner)
    if reroute := getattr(runner, "rerouted", None):
        first.rerouted = lambda routes: entering(routes, reroute(routes))
    return first  # type: ignore[no-any-return]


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
