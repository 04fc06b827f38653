"""The errors that say which ranks are at fault, and what they were doing."""

from __future__ import annotations

from collections.abc import Sequence

from .._contracts.errors import CommTimeoutError, MismatchError, PeerLostError, name_ranks
from .history import MESSAGE_OPS, History

_MAX_RANKS_SHOWN = 8
_DEADLOCK_ADVICE = {
    "send": "A send that is too large to buffer waits for its recv, so one of them must recv first",
    "recv": "One of them must send first",
}


def disagreement(history: History, ranks: Sequence[int], number: int) -> MismatchError:
    calls = "".join(f"\n  rank {rank}: {history.entry(rank, number)}" for rank in ranks)
    return MismatchError(f"ranks disagree on call {number}:{calls}", ranks)


def divergence(ranks: Sequence[int], number: int) -> MismatchError:
    """For a disagreement that lies too far back for the other host's call to be known."""
    return MismatchError(
        f"ranks on different hosts disagree on one of their first {number} calls. "
        "UNICOMM_CHECK=1 shows which, and how",
        ranks,
    )


def loss(history: History, lost: Sequence[int]) -> PeerLostError:
    last = history.entry(lost[0], history.calls(lost[0]))
    known = "call" if lost[0] in history.near else "call heard of"
    message = f"{name_ranks(lost)} exited or closed the group. Last {known}: {last}"
    return PeerLostError(message, lost)


def lateness(
    history: History, size: int, timeout: float, waiting_for: Sequence[int], ask_hosts: bool
) -> CommTimeoutError:
    """With `ask_hosts`, it first takes seconds to learn which ranks elsewhere show life."""
    known, silent, notes = history.near, [], []
    if history.heartbeats and ask_hosts:
        if (found := history.heartbeats.silent()) is None:
            silent = [rank for rank in range(size) if rank not in known]
            notes = [f"The host of rank {history.rank} cannot reach the job's store."]
        else:
            known, silent = [*range(size)], found
            notes = [f"Nothing is heard from {name_ranks(silent)}."] * bool(silent)
    if not silent and (deadlock := _deadlock(history, timeout, waiting_for)):
        return deadlock
    late = sorted({*history.behind(known), *silent}) or waiting_for
    headline = f"{name_ranks(late)} did not arrive within {timeout:g} s."
    lines = [" ".join([headline, *notes]), "Latest calls:"]
    shown = [*dict.fromkeys([history.rank, *late, *known])][:_MAX_RANKS_SHOWN]
    for rank in sorted(shown):
        for number in history.recent(rank):
            lines.append(f"  rank {rank}, call {number}: {history.entry(rank, number)}")
        lines += (f"  rank {rank}, now: {text}" for text in _messages_under_way(history, rank))
    return CommTimeoutError("\n".join(lines), late)


def _deadlock(
    history: History, timeout: float, waiting_for: Sequence[int]
) -> CommTimeoutError | None:
    """Ranks that are all in a send, or all in a recv, and each with the next as its peer."""
    for op in MESSAGE_OPS:
        ring, peer = [history.rank], history.partner(history.rank, op)
        if peer not in waiting_for:
            continue
        while peer is not None and peer not in ring:
            ring.append(peer)
            peer = history.partner(peer, op)
        if peer is not None:
            ring = ring[ring.index(peer) :]
            return CommTimeoutError(
                f"{name_ranks(ring)} {'both' if len(ring) == 2 else 'all'} {op} first, and have "
                f"waited {timeout:g} s for each other. {_DEADLOCK_ADVICE[op]}.",
                ring,
            )
    return None


def _messages_under_way(history: History, rank: int) -> list[str]:
    peers = (history.partner(rank, op) for op in MESSAGE_OPS)
    texts = zip(("send to", "recv from"), peers, strict=True)
    return [f"{text} rank {peer}" for text, peer in texts if peer is not None]
