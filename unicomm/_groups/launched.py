"""Forms the group of a launcher's job."""

from __future__ import annotations

import contextlib
from functools import partial

from .._contracts.errors import CommError, UnsupportedError
from .._contracts.network import Network, Rendezvous
from .._discovery.launchers import Job
from .._discovery.lookout import Lookout, is_loopback
from .._discovery.roll_call import RollCall
from .._registry.plugins import registry
from .._system.descriptors import fill_standard_streams
from .._system.interrupts import reraise_interrupt
from . import lifetime
from .forming import needs_network, require_size
from .group import Group

#: Rank 0 may hold a job's store, which must outlive its first group.
_networks: dict[Rendezvous, Network] = {}
#: The jobs whose launcher did not say so, but whose ranks were found to share a host.
_on_one_host: set[Rendezvous] = set()


def join_job(job: Job, timeout: float, deterministic: bool) -> Group:
    try:
        return _join(job, timeout, deterministic)
    except CommError as error:
        error.job_ranks = error.job_ranks or error.ranks  # no group was there to tell them
        raise


def _join(job: Job, timeout: float, deterministic: bool) -> Group:
    require_size(job.size)
    fill_standard_streams()
    joining, where = _Joining(job, timeout, deterministic), job.rendezvous
    if where is None or job.size == 1:
        return joining.on_this_host()
    if needs_network(job.spans_hosts is True, "mpi" if where.kind == "mpi" else "gloo"):
        group = joining.at_store(where)
    elif job.spans_hosts is False or where in _on_one_host:
        group = joining.on_this_host()
    elif is_loopback(where.host):
        group = joining.wherever_the_others_are(where)
    else:
        group = joining.at_store(where)

    if group._owner.placement:
        lifetime.keep_store_for(group._owner, where)
    else:
        _on_one_host.add(where)
        free_port(group, _networks.pop(where, None))
    return group


def free_port(group: Group, network: Network | None) -> None:
    """Collective: closes a store that only served to meet, before any rank can want its port."""
    with contextlib.ExitStack() as undo:
        undo.callback(group.close)
        if network:
            network.close()
        group._owner.call("set-up", group._owner.planner.peers._barrier)
        undo.pop_all()


class _Joining:
    def __init__(self, job: Job, timeout: float, deterministic: bool) -> None:
        self._job, self._timeout = job, timeout
        self._form = partial(
            Group, rank=job.rank, size=job.size, timeout=timeout, deterministic=deterministic
        )

    def on_this_host(self) -> Group:
        return self._form(self._job.key, poll=self._job.poll, families=self._job.families)

    def at_store(self, where: Rendezvous) -> Group:
        job = self._job
        try:
            roll = RollCall(_network(where), job.rank, job.size, self._timeout).attend()
        except UnsupportedError as error:
            reraise_interrupt(error)
            if job.spans_hosts is not None:
                raise
            return self.on_this_host()  # the ranks may well be there
        except ConnectionError as error:
            reraise_interrupt(error)
            raise CommError(f"init: the job's store cannot be reached: {error}") from None
        return self._form(roll.key, poll=job.poll, placement=roll.placement)

    def wherever_the_others_are(self, where: Rendezvous) -> Group:
        job = self._job
        with contextlib.closing(Lookout(job, partial(_network, where))) as lookout:
            try:
                return self._form(job.key, poll=lookout.poll, families=job.families)
            except CommError as error:
                reraise_interrupt(error)
                if not lookout.has_moved():
                    raise
            return self.at_store(where)


def _network(where: Rendezvous) -> Network:
    if not 0 <= where.port < 65536:
        raise ValueError(f"init: the port of the job's store must be below 65536, not {where.port}")
    network = _networks.get(where) or registry().manager.hook.unicomm_network(rendezvous=where)
    if network is None:
        raise UnsupportedError(
            f"init: this launcher's hosts meet through {where.kind}; "
            f"install unicomm's `{where.kind}` extra"
        )
    return _networks.setdefault(where, network)
