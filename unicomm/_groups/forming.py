"""Sets up what a group needs before its first call."""

from __future__ import annotations

import contextlib
import secrets
from collections import Counter
from collections.abc import Collection

from .._contracts.spec import CPU
from .._discovery.host_sockets import HostSockets, Poll
from .._discovery.placement import Placement
from .._health.monitor import Monitor
from .._health.roots import Process
from .._planning.capabilities import Capabilities, allowed_backends, local_capabilities
from .._planning.planner import Planner
from .._queue.turns import abandon
from .._system.descriptors import raise_descriptor_limit
from .._transport.peers import Peers
from .._transport.wire import Wire
from .owner import CallOwner

MAX_RANKS = 256  # on one host
_MAX_RANKS_IN_ALL = 4096


def form(
    key: str,
    rank: int,
    size: int,
    timeout: float,
    deterministic: bool,
    poll: Poll,
    placement: Placement | None,
    families: Collection[int],
    job_rank: int,
) -> CallOwner:
    """Collective among those who pass the same key. `poll` may raise to end the first waits."""
    if placement and not needs_network(any(placement.hosts), placement.network.engine):
        placement = None
    require_size(size)
    hosts = placement.hosts if placement else [0] * size
    if max(Counter(hosts).values()) > MAX_RANKS:
        raise ValueError(f"a group of {size} ranks may have at most {MAX_RANKS} on one host")
    capabilities = local_capabilities()
    near = [r for r, host in enumerate(hosts) if host == hosts[rank]]
    sockets = HostSockets(f"{key}/{hosts[rank]}", near.index(rank), near, timeout, poll, families)
    with contextlib.ExitStack() as undo:
        undo.callback(sockets.close)
        undo.push(lambda kind, error, trace: sockets.announce(error) if error else None)
        monitor = Monitor(sockets, placement, f"unicomm/{key}")
        undo.callback(monitor.close)
        monitor.chain.open()
        sockets.poll = monitor.set_up_poll()

        def fail(kind: object, error: BaseException | None, trace: object) -> None:
            if error:
                abandon(monitor, "set-up", error)

        undo.push(fail)
        wire = None
        if placement:
            raise_descriptor_limit()
            wire = Wire(f"unicomm/{key}/wire", placement, monitor)
            undo.callback(wire._close, True)
            undo.push(fail)  # so that the cause is known before the connections break

        peers = Peers(sockets, monitor, list(range(size)), wire)
        holds_store = bool(placement and placement.network.holds_store)
        mine = [
            secrets.token_hex(16),
            deterministic,
            capabilities,
            holds_store,
            Process.this(job_rank),
        ]
        keys, wishes, everyones, holders, processes = zip(*peers.gather(mine), strict=True)
        monitor.meet([Process(*process) for process in processes])
        monitor.store_holder = holders.index(True) if any(holders) else None
        planner = Planner(peers, monitor, Capabilities(everyones), any(wishes))
        planner.connect_all(CPU)
        if placement:
            on_host = Planner(Peers(sockets, monitor, near), monitor, planner.capabilities, False)
            on_host.connect_all(CPU)
            planner.on_host = on_host if all(peers.gather(on_host.reaches(CPU))) else None
        sockets.key = f"{keys[0]}/{hosts[rank]}"
        sockets.release()
        undo.pop_all()
    return CallOwner(keys[0], placement, sockets, planner)


def require_size(size: int) -> None:
    if size > _MAX_RANKS_IN_ALL:
        raise ValueError(f"a group has at most {_MAX_RANKS_IN_ALL} ranks, not {size}")


def needs_network(spans_hosts: bool, engine: str) -> bool:
    """On one host too, if the user leaves CPU tensors no other way."""
    allowed = allowed_backends()
    return spans_hosts or (engine in allowed and "shm" not in allowed)
