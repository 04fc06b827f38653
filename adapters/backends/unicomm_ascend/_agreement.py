"""How ranks agree to use a fused op of the vendor.

Whether one fits depends also on what ranks do not share, such as their frameworks and a matmul's
local dimension. So the hosts vote. Once they have all cast the same ballot a few times, a call with
that ballot waits for no peer. The call log then tells if a rank has come with another one. So each
of these calls takes two numbers in the call log.
"""

from __future__ import annotations

from collections import Counter

from unicomm.plugin import Peers

_VOTES = 2
_ADVICE = "ranks that begin to differ in this need UNICOMM_ASCEND_FUSED=0"


class Agreements:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        #: By subject and ballot: the number of votes, and the result of the latest.
        self._votes: Counter[tuple[str, str | None]] = Counter()
        self._results: dict[tuple[str, str | None], bool] = {}
        #: Those on which ranks have differed. A rank's own ballot says nothing about them.
        self._disputed: set[str] = set()

    def is_fused(self, subject: str, ballot: str | None, is_able: bool) -> bool:
        """Collective. All ranks give the same `subject`.

        `ballot` is what must be alike for the op, or None if this rank declines. `is_able` counts
        only in a vote.
        """
        key = subject, ballot
        if self._votes[key] >= _VOTES and subject not in self._disputed:
            self._peers.compare(f"{subject}, {ballot or 'unfused'}, as agreed ({_ADVICE})")
            return self._results[key]
        self._peers.compare(f"{subject}, a vote on the vendor's op")
        ballots, able = zip(*self._peers.gather([ballot, is_able]), strict=True)
        if len(set(ballots)) > 1:
            self._disputed.add(subject)
            return False
        self._votes[key] += 1
        self._results[key] = ballot is not None and all(able)
        return self._results[key]
