"""Groups of ranks."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from .._contracts.arguments import integer, named
from .._contracts.errors import CommError, PeerLostError, UnsupportedError, name_ranks
from .._discovery.host_sockets import Poll
from .._discovery.placement import Placement
from .._health.stats import Stats
from .._system.interrupts import ignoring, reraise_interrupt
from . import carriers
from .capturing import capturing
from .configuring import configure
from .forming import form
from .survivors import regroup


class Group:
    """Ranks that communicate. Get one from `init`, `adopt`, `connect`, `split` or `subgroup`.

    Every rank makes the same calls in the same order. Calls from several threads take turns.
    A group stays open until `close`, the end of a `with group:` block, or the end of the process.
    """

    def __init__(
        self,
        key: str,
        rank: int,
        size: int,
        timeout: float,
        deterministic: bool,
        poll: Poll = lambda missing, waited: None,
        placement: Placement | None = None,
        families: Sequence[int] = (),
        job_rank: int | None = None,
    ) -> None:
        job_rank = rank if job_rank is None else job_rank
        self._owner = owner = form(
            key, rank, size, timeout, deterministic, poll, placement, families, job_rank
        )
        #: By rank: its number in the job.
        self._job_ranks = tuple(process.job_rank for process in owner.monitor.chain.processes)
        #: What `shrink` has put in this group's place.
        self._successor: Group | None = None
        self._subgroups: dict[tuple[int, ...], Group] = {}
        self._forming: dict[tuple[int, ...], threading.RLock] = {}
        #: How often each has been formed, as a closed one's key cannot be used again.
        self._times_formed: Counter[tuple[int, ...]] = Counter()

    @property
    def rank(self) -> int:
        """This process's number in the group, from 0."""
        return self._owner.rank

    @property
    def size(self) -> int:
        """The number of ranks, which the manual calls W."""
        return self._owner.size

    def split(self, color: int | None, key: int | None = None) -> Group | None:
        """Divides the ranks into new groups, one for each color. Every rank must call it.

        Args:
            color: An integer that the ranks of one new group share, or None to join no group.
            key: An integer that orders a new group's ranks. Ties keep their present order.

        Returns:
            This rank's new group, with this group's settings. None if `color` is None.

        Raises:
            TypeError: `color` or `key` is not an integer.

        Examples:
            >>> uc.init().split(color=rank % 2)
            <unicomm.Group rank 0 of 1>
        """
        owner, wish = self._owner, list[Any]()

        def check() -> str:
            wish.append(None if color is None else integer("color", color))
            wish.append(0 if key is None else integer("key", key))
            return ""

        def work() -> Group | None:
            owner.planner.peers._barrier()
            wishes, mine = owner.planner.peers.gather(wish), wish[0]
            if mine is None:
                return None
            members = sorted((k, rank) for rank, (c, k) in enumerate(wishes) if c == mine)
            ranks = [rank for _, rank in members]
            return self._part("split", f"{owner.monitor.calls}/{mine}", ranks, needs_parent=True)

        return owner.collective("split", check, work)

    def subgroup(self, ranks: Iterable[int]) -> Group:
        """Returns the group of some ranks of this one. Only those ranks call it.

        It does not count as a call on this group, so it also works among a failure's survivors.
        An op's `group=(0, 2)` is short for `group=init().subgroup((0, 2))`.

        Args:
            ranks: The members, in their new order. This rank must be one of them.

        Returns:
            A group with this group's settings. Later calls with these ranks return the same one.

        Raises:
            ValueError: A rank repeats or is out of range, or this rank is missing.

        Examples:
            >>> uc.init().subgroup([1, 0])
            <unicomm.Group rank 1 of 2>
        """
        try:
            members = _members(ranks, self.rank, self.size)
        except (TypeError, ValueError) as error:
            raise named("subgroup", error) from None

        if not self._has_subgroup(members):
            self._owner.require_open()
            # Not with the turn, which a started call may hold until these ranks go on.
            with self._forming.setdefault(members, threading.RLock()):
                if not self._has_subgroup(members):
                    name = f"subgroup/{members}/{self._times_formed[members]}"
                    group = self._part("subgroup", name, [*members], needs_parent=False)
                    self._subgroups[members] = group
                    self._times_formed[members] += 1
        return self._subgroups[members]._latest()

    def configure(
        self,
        *,
        backends: str | Sequence[str] | None = None,
        max_sms: int | None = None,
        threads: int | None = None,
    ) -> None:
        """Changes settings of this group, and of those later made from it. Every rank calls it.

        A setting that is None stays as it is.

        Args:
            backends: The only backends to use, in place of `UNICOMM_BACKENDS`: a list of names, or
                one string with commas. An empty list allows all. It cannot add a network to a
                one-host group that has none. For `gloo` or `mpi` there, set the variable first.
            max_sms: The most SMs, from 1, that the `cuda` backend's kernels hold while they wait
                for peers. It changes no bits, and does not bound NCCL or the GEMMs. A MoE op
                follows the lowest bound of any rank.
            threads: The most CPU threads of a rank, up to 1,024. It changes no bits. By default
                they are the framework's intra-op count, up to the rank's share of the cores. NumPy
                arrays get one by default, and more only with the system's libgomp.

        Raises:
            ValueError: A setting is out of range, or a `send` or `recv` still awaits the other.

        Examples:
            >>> with uc.init().split(0) as group:
            ...     group.configure(backends=["shm"], max_sms=16)
        """
        configure(self._owner, backends, max_sms, threads)

    def capturing(self) -> AbstractContextManager[None]:
        """Put this around the capture of CUDA graphs, to make their collectives faster.

        Every rank must enter it. At its end the ranks map each other's tensors, so that replays
        need no staging copy. Results are the same without it. On other devices it is a barrier.

        It may enclose many captures. Tensors that peers cannot map, and a group's calls beyond the
        first 16,384, are still staged; `UNICOMM_LOG=info` gives the count. A deleted graph's memory
        returns to the driver when the next `capturing` ends, or when the group closes.

        Examples:
            >>> with uc.init().capturing():  # and, on a GPU, torch.cuda.graph(graph)
            ...     total = uc.all_reduce(np.ones(2))
        """
        return capturing(self._owner)

    @contextmanager
    def shared_memory(self) -> Iterator[None]:
        """Put this around the experts' last GEMM, so that `moe_combine` reads it where it lies.

        It is not collective. Tensors that the framework allocates inside may lie in memory that the
        peers map. They are ordinary tensors, and are freed as usual. Where the framework or the
        backend has no such memory, or it has run out, their rows are staged. Results are the same.

        The pool starts at the group's first dispatch of 16 MiB, and the last block may overshoot
        its limit. A group maps up to 4,096 allocations. In Paddle, and in torch with
        `expandable_segments` or `cudaMallocAsync`, only tensors from `shared_like` are mapped.

        Examples:
            >>> d = uc.moe_dispatch(np.ones((1, 2)), np.array([[1]]), np.ones((1, 1)), 2)
            >>> with uc.init().shared_memory():
            ...     y = d.x @ np.full((2, 2), 3.0)
            >>> uc.moe_combine(y, d.handle)
            array([[6., 6.]])
        """
        self._owner.require_open()
        with ExitStack() as stack:
            for connection, _ in [*self._owner.planner.connections.values()]:
                stack.enter_context(connection.shared_memory())
            yield

    def shrink(self) -> Group:
        """Forms a new group of the survivors of a failure. Every survivor must call it.

        It closes this group, and the new one takes its place. The ranks at the root of a timeout
        are not waited for. Any other has the timeout to call, from the end of whatever it is
        waiting for in another group. One that has not failed yet gets a `PeerLostError`.

        Returns:
            The survivors, in their old order.

        Raises:
            UnsupportedError: The group spans several hosts, or has lost the store that it needs.
            CommTimeoutError: The others have gone on without this rank.

        Examples:
            >>> group = uc.init().split(0)
            >>> if rank == 1:
            ...     group.close()
            ... else:
            ...     try:
            ...         group.barrier()
            ...     except uc.PeerLostError:
            ...         group = group.shrink()
            >>> group
            <unicomm.Group rank 0 of 1>
        """
        owner, monitor = self._owner, self._owner.monitor

        def find_survivors() -> Group:
            with ignoring(CommError):
                monitor.check_peers()  # so that a lost rank, and not this call, is the cause
            leaving = PeerLostError(f"rank {self.rank} has called shrink", [self.rank])
            return regroup(monitor, monitor.fail(leaving), self._form)

        owner.require_open()
        if any(monitor.hosts):
            raise UnsupportedError("shrink: the group spans several hosts; restart the job")
        self._successor = owner.call("shrink", find_survivors)
        owner.abort("has called shrink")  # so `close` has no failure left to raise
        owner.close()
        return self._successor

    def barrier(self) -> None:
        """Returns once every rank has called it. It does not wait for device work.

        Raises:
            CommError: A rank is lost or late, or is making another call.

        Examples:
            >>> uc.init().barrier()
        """
        self._owner.collective("barrier", str, self._owner.planner.peers._barrier)

    def check(self) -> None:
        """Waits for the group's started collectives and its device work.

        On a GPU the host runs ahead of the ops, so call this before you trust their results.

        Raises:
            CommError: That work, or anything before it, has failed the group.

        Examples:
            >>> work = uc.start(uc.all_reduce, np.ones(2))
            >>> uc.init().check()
            >>> work.done()
            True
        """
        self._owner.check()

    def stats(self, *, reset: bool = False) -> Stats:
        """Returns what this rank has called on the group, and for whom it has waited.

        It is not collective, and waits for nothing. The counts run from the group's start. If it
        has adopted a process group whose backend is unicomm, they include that one's calls.

        Args:
            reset: Has the next result count from now.

        Returns:
            `calls` and `bytes` (of this rank's inputs), each a dict by op name, and `waited_for`,
            a list by rank of the seconds waited for it as the last to arrive. It prints as a table.

        Examples:
            >>> group = uc.init().split(0)
            >>> total = uc.all_reduce(np.ones(4), group=group)
            >>> group.stats().bytes
            {'all_reduce': 32}
        """
        return carriers.stats(self._owner, reset)

    def abort(self, reason: str = "aborted the group") -> None:
        """Fails the group, so that every rank's waits on it end with `PeerLostError`.

        One rank calls it, from any thread.

        Args:
            reason: What the errors say after this rank's name.

        Examples:
            >>> group = uc.init().split(0)
            >>> uc.init().barrier()
            >>> if rank == 1:
            ...     group.abort("ran out of data")
            >>> try:
            ...     group.barrier()
            ... except uc.PeerLostError as error:
            ...     print(error)
            rank 1 ran out of data
        """
        self._owner.abort(reason)

    def close(self) -> None:
        """Delivers the started calls, waits for device work, and frees the group.

        Ranks that still need this one get a `PeerLostError`. It waits for other threads' calls too,
        but ends a `recv` whose message is not coming with `CommError`. While an exception is under
        way it waits for a second, and then acts as `abort`. So it does at once from a signal
        handler that has interrupted a call.

        Raises:
            CommError: A started call has failed, and nobody has seen its error.

        Examples:
            >>> group = uc.init().split(0)
            >>> group.close()
        """
        self._owner.close()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<unicomm.Group rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: object) -> Group:
        return self  # a copied model keeps talking to the same ranks

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a unicomm group cannot be pickled, and so neither can a parallel layer or a MoE "
            "handle. Save a layer's state_dict(), and a Dispatched as d._replace(handle=None)"
        )

    def _latest(self) -> Group:
        return self._successor._latest() if self._successor else self

    def _has_subgroup(self, members: tuple[int, ...]) -> bool:
        return members in self._subgroups and not self._subgroups[members]._latest()._owner.ended

    def _part(self, op: str, name: str, ranks: list[int], needs_parent: bool) -> Group:
        """`_form`, which ends if one of the ranks exits, with errors in this group's numbers.

        If it `needs_parent`, a failure of this group ends it too. Another thread may close this.
        """
        owner, monitor = self._owner, self._owner.monitor

        def look() -> None:
            if needs_parent:
                monitor.check()
            near = (rank for rank in ranks if rank in monitor.shared_file.pages)
            if gone := [ranks.index(rank) for rank in near if monitor.is_gone(rank)]:
                raise PeerLostError(f"{name_ranks(gone)} exited or closed the parent group", gone)

        def poll() -> None:
            owner.require_open()
            monitor.look_if_open(look)

        try:
            poll()
            return self._form(name, ranks, poll)
        except CommError as error:
            reraise_interrupt(error)
            if needs_parent:  # a rank may have passed this group's failure on to the new one
                owner.require_open()
                monitor.look_if_open(monitor.check_hosts)
            blamed = [ranks[rank] for rank in error.ranks]
            message = f"{op} failed at {name_ranks(blamed or ranks)}. In the new group, {error}"
            renumbered = type(error)(message, blamed)
            renumbered.job_ranks, renumbered._roots = error.job_ranks, error._roots
            monitor.look_if_open(partial(monitor.pass_on_blame, renumbered))
            raise renumbered from None

    def _form(self, name: str, ranks: list[int], poll: Callable[[], None]) -> Group:
        """Collective among some of the ranks: their own group, with this one's settings."""
        owner, monitor, planner = self._owner, self._owner.monitor, self._owner.planner

        def note_and_poll(missing: list[int], waited: float) -> None:
            monitor.look_if_open(partial(monitor.note_wait, [ranks[n] for n in missing], waited))
            poll()

        child = Group(
            f"{owner.key}/{name}",
            ranks.index(self.rank),
            len(ranks),
            monitor.timeout,
            planner.deterministic,
            note_and_poll,
            owner.placement and owner.placement.of(ranks),
            job_rank=self._job_ranks[self.rank],
        )
        settings = planner.capabilities.backends, owner.max_sms, planner.peers.threads
        child._owner.call("set-up", child._owner.configure, *settings)
        return child


def _members(ranks: Iterable[int], rank: int, size: int) -> tuple[int, ...]:
    if not isinstance(ranks, Iterable) or isinstance(ranks, set | frozenset):
        raise TypeError(f"ranks must be a sequence of integers, not {ranks!r}")
    members = tuple(integer("each rank", member) for member in ranks)
    if len(set(members)) != len(members) or not all(0 <= member < size for member in members):
        raise ValueError(f"ranks must be distinct and 0 to {size - 1}, not {list(members)}")
    if rank not in members:
        raise ValueError(f"only its ranks call it, and rank {rank} is not in {list(members)}")
    return members
