"""Compares what two ranks' devices send each other, after the fact, so that no call waits for it.

Each end keeps a digest of all its transfers so far. The watchdog shows the other end its latest,
and whichever of the two is ahead can then compare.
"""

from __future__ import annotations

import functools
from collections import deque
from typing import TYPE_CHECKING, Any

from .._contracts.errors import MismatchError
from .shared_file import SharedFile, Slot

if TYPE_CHECKING:
    from .heartbeats import Heartbeats

#: So many transfers are remembered. So is one in so many for much longer, as the other end's news
#: may be of a transfer that lies further back.
_KEPT = 512
_MAX_TEXT_CHARACTERS = 60

#: A transfer's number, the digest up to it, and its text.
Entry = tuple[int, int, str]


class Account:
    """One end of the transfers of one kind, from one rank to another."""

    def __init__(self) -> None:
        self._recent: deque[Entry] = deque([(0, 0, "")], _KEPT)
        self._milestones: deque[Entry] = deque(maxlen=_KEPT)
        #: The transfers that are known to agree.
        self.agreed = 0

    def enter(self, fingerprint: int, text: str) -> None:
        count, digest, _ = self._recent[-1]
        self._recent.append(entry := (count + 1, hash((digest, fingerprint)), text))
        if entry[0] % _KEPT == 0:
            self._milestones.append(entry)

    def latest(self) -> list[Entry]:
        """The latest milestone, if any, and the latest transfer."""
        count, digest, text = self._recent[-1]
        milestones = [(*self._milestones[-1][:2], "")] if self._milestones else []
        return [*milestones, (count, digest, text[:_MAX_TEXT_CHARACTERS])]

    def find(self, count: int) -> Entry | None:
        entries = [*self._recent.copy(), *self._milestones.copy()]
        return next((entry for entry in entries if entry[0] == count), None)


class Ledger:
    def __init__(self, rank: int, shared_file: SharedFile) -> None:
        self._rank, self._file = rank, shared_file
        #: By kind, sender and receiver.
        self._accounts: dict[tuple[str, int, int], Account] = {}

    def account(self, kind: str, sender: int, receiver: int) -> Account:
        key = kind, sender, receiver
        return self._accounts.get(key) or self._accounts.setdefault(key, Account())

    def statement(self, for_this_host: bool) -> dict[str, list[Entry]]:
        return {
            str(key): account.latest()
            for key, account in self._accounts.copy().items()
            if (self._other_end(key) in self._file.pages) == for_this_host
        }

    def publish(self) -> None:
        """To this host. Heartbeats carry the rest."""
        if self._accounts:
            self._file.post(Slot.LEDGER, self.statement(for_this_host=True))

    def disagreement(self, heartbeats: Heartbeats | None) -> MismatchError | None:
        @functools.cache
        def statement_of(peer: int) -> Any:
            if heartbeats is None or peer in self._file.pages:
                return self._file.read(peer, Slot.LEDGER) or {}
            heartbeats.follow([peer])
            return heartbeats.status(peer).ledger

        for key, account in self._accounts.copy().items():
            if account.agreed == account.latest()[-1][0]:
                continue
            for count, digest, text in statement_of(self._other_end(key)).get(str(key), ()):
                if count > account.agreed and (mine := account.find(count)):
                    if mine[1] != digest:
                        return self._mismatch(key, account.agreed + 1, count, mine[2], text)
                    account.agreed = count
        return None

    def _other_end(self, key: tuple[str, int, int]) -> int:
        return key[2] if key[1] == self._rank else key[1]

    def _mismatch(
        self, key: tuple[str, int, int], first: int, last: int, mine: str, theirs: str
    ) -> MismatchError:
        kind, sender, receiver = key
        sent, expected = (mine, theirs) if sender == self._rank else (theirs, mine)
        which = f"{kind} {last}" if first == last else f"one of {kind}s {first} to {last}"
        message = f"ranks disagree on {which} between the devices of ranks {sender} and {receiver}"
        if theirs and theirs != mine[:_MAX_TEXT_CHARACTERS]:
            message += f":\n  rank {sender} sends {sent}\n  rank {receiver} expects {expected}"
        else:
            message += ". UNICOMM_CHECK=1 shows which, and how"
        return MismatchError(message, [sender, receiver])
