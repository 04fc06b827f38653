"""Starts the ranks, kills, interrupts or stops one, judges what the others said, and restarts."""

from __future__ import annotations

import multiprocessing
import os
import secrets
import signal
import time
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from ..._registry.plugins import registry
from . import rank as ranks
from .board import INTERRUPT, Board, Orders, Phase
from .tally import Fault, Goal, Tally

_TICK_SECONDS = 0.01
_START_SECONDS = 60
_SHARE_AIMED_AT_SPLITS = 0.25
_SHARE_IN_GRIDS = 0.5


class _Kill(NamedTuple):
    #: It comes `delay` seconds after every rank has been seen to finish this op.
    op: int
    delay: float
    rank: int
    in_split: bool
    in_grid: bool
    #: After INTERRUPT the rank must end by itself.
    signal: int


def soak(tally: Tally, goal: Goal, timeout: float, show: Callable[[int], None]) -> None:
    """Fills the tally. It stops early at Ctrl-C, and if the job fails without a kill."""
    registry()  # the ranks inherit the loaded plugins
    rng, end = Random(tally.seed), tally.first + goal.ops
    signals = [signal.SIGKILL] * goal.kills + [INTERRUPT] * goal.interrupts
    signals += [signal.SIGSTOP] * goal.stops
    plan = sorted(
        _Kill(
            rng.randrange(tally.first, end),
            rng.uniform(0, 2 * _TICK_SECONDS),
            rng.randrange(tally.ranks),
            rng.random() < _SHARE_AIMED_AT_SPLITS,
            number == signal.SIGSTOP or rng.random() < _SHARE_IN_GRIDS,
            number,
        )
        for number in signals
    )
    for kill in (*plan, None):
        first = tally.first + tally.ops
        if not kill and first >= end:
            return
        splits_from = kill.op if kill and kill.in_split else None
        orders = Orders(tally.seed, tally.ranks, first, None if kill else end, splits_from, timeout)
        if kill:
            orders = orders._replace(has_grid=kill.in_grid, has_stop=kill.signal == signal.SIGSTOP)
        life = _Life(orders, kill, tally)
        life.run(show)
        life.judge()
        if tally.interrupted or life.killed_at is None:
            return


class _Life:
    """The job, from one start to its end."""

    def __init__(self, orders: Orders, kill: _Kill | None, tally: Tally) -> None:
        self.orders, self.kill, self.tally, self.board = orders, kill, tally, Board(orders)
        self.killed_at: float | None = None
        self.stuck: list[int] = []
        self.statuses: list[int | None] = []
        # Forked, because importing NumPy and ml_dtypes at every restart would outlast the ops.
        job, fork = secrets.token_hex(16), multiprocessing.get_context("fork")
        self.processes = [
            fork.Process(target=ranks.main, args=(self.board, rank, job, os.getpid()))
            for rank in range(orders.size)
        ]

    def run(self, show: Callable[[int], None]) -> None:
        try:
            self._start()
            self._watch(show)
        except KeyboardInterrupt:
            self.tally.interrupted = True
        finally:
            # Stopped first, so that none reports the end of another.
            left = [process for process in self.processes if process.is_alive()]
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in filter(None, (process.pid for process in left)):
                    os.kill(pid, number)
            for process in left:
                process.join()

    def _start(self) -> None:
        # Python would swallow a KeyboardInterrupt that lands in the hooks that follow a fork.
        interrupts: list[int] = []
        usual = signal.signal(signal.SIGINT, lambda number, frame: interrupts.append(number))
        try:
            for process in self.processes:
                process.start()
        finally:
            signal.signal(signal.SIGINT, usual)
        if interrupts:
            signal.raise_signal(signal.SIGINT)

    def _watch(self, show: Callable[[int], None]) -> None:
        board, kill = self.board, self.kill
        seen, idle_ticks = None, 0  # not the clock, which also runs after Ctrl-Z
        while True:
            time.sleep(_TICK_SECONDS)
            self.statuses = [process.exitcode for process in self.processes]
            running = [rank for rank, status in enumerate(self.statuses) if status is None]
            done, starting = min(board.done), Phase.STARTING in board.phases
            whole = len(running) == self.orders.size
            show(self.tally.ops + done)
            if not running or any(self.statuses[r] is not None for r in self._starting()):
                return
            if kill and self.orders.has_stop and running == [kill.rank]:
                return
            state = done, sum(board.done_shrunk), running, starting
            seen, idle_ticks = state, idle_ticks + 1 if state == seen else 0
            if idle_ticks * _TICK_SECONDS > self.orders.timeout + _START_SECONDS * starting:
                self.stuck = running
                return
            due = kill and self.killed_at is None and done > max(0, kill.op - self.orders.first)
            if kill and due and whole:
                time.sleep(kill.delay)
                self.killed_at = time.monotonic()
                victim = self.processes[kill.rank].pid
                assert victim is not None
                os.kill(victim, kill.signal)

    def _starting(self) -> list[int]:
        """If one of these has ended, the others would wait for it to join."""
        return [rank for rank, phase in enumerate(self.board.phases) if phase == Phase.STARTING]

    def judge(self) -> None:
        board, tally, events = self.board, self.tally, self.board.collect()
        tally.ops += min(board.done)
        for event in sorted(events["wrong"], key=lambda event: event["op"]):
            op = f"op {event['op']}" + " after a shrink" * (event["size"] < self.orders.size)
            tally.add_wrong(op, f"on rank {event['rank']}, {event['text']}")
        context = ""
        if self.kill and self.killed_at is not None:
            victim = self.kill.rank
            if self.orders.has_stop:
                tally.stops += 1
                cause = f"stop {tally.stops}"
            elif self.kill.signal == INTERRUPT:
                tally.interrupts += 1
                cause = f"interrupt {tally.interrupts}"
            else:
                tally.landings[Phase(board.phases[victim])] += 1
                cause = f"kill {tally.kills}"
                self.statuses[victim] = None
            context = f"after {cause}, when {board.whereabouts(victim)}: "
            self._judge_survivors(victim, self.killed_at, events, context)
        else:
            for event in events["lost"]:
                tally.add(Fault.OTHER, f"with no kill, {event['text']}")
        for event in events["raised"]:
            tally.add(Fault.OTHER, context + event["text"], event["traceback"])
        for rank, status in enumerate(self.statuses):
            if status:
                end = f"signal {-status}" if status < 0 else f"status {status}"
                tally.add(Fault.OTHER, f"{context}{board.whereabouts(rank)}, and ended with {end}")
        if self.stuck:
            stuck = "; ".join(map(board.whereabouts, self.stuck))
            tally.add(Fault.HANG, f"{context}no progress for {self.orders.timeout:g} s: {stuck}")

    def _judge_survivors(
        self, victim: int, killed_at: float, events: dict[str, list[Any]], context: str
    ) -> None:
        board, tally = self.board, self.tally
        survivors = [rank for rank in range(self.orders.size) if rank != victim]
        tally.ops_after_shrink += min(board.done_shrunk[rank] for rank in survivors)
        for rank in survivors:
            # A survivor that lost the victim in a subgroup then loses it in the world too.
            mine = [event for event in events["lost"] if event["rank"] == rank]
            if wrong := [e for e in mine if not self._names(e, victim) or e["time"] < killed_at]:
                blamed = f"ranks={wrong[0]['named']}, job_ranks={wrong[0]['roots']}"
                tally.add(Fault.BLAME, f"{context}{wrong[0]['text']} ({blamed})")
            elif mine and self.orders.has_stop:
                tally.named_after_stops += 1
            elif mine:
                tally.detections.append(mine[0]["time"] - killed_at)
        for event in events["shrunk"]:
            if event["members"] != survivors:
                text = f"on rank {event['rank']}, it holds ranks {event['members']}"
                tally.add_wrong(f"{context}the shrink", text)

    def _names(self, event: dict[str, Any], victim: int) -> bool:
        """In a grid, `ranks` may be those through which the survivor was waiting for the victim."""
        is_direct = (
            None not in event["named"] if self.orders.has_grid else event["named"] == [victim]
        )
        return bool(is_direct and event["roots"] == [victim])
