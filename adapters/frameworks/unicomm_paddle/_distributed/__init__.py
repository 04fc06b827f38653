"""Puts paddle.distributed on unicomm, by replacing the parts that are written in C++."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import paddle

from .. import _backward, _deep_ep, _private, _to_static
from . import cpu_builds, refusals, ring_ops
from .joining import join
from .process_group import ProcessGroup
from .reducer import Reducer

#: In a graph, their functions would become ops of Paddle's own backend.
_COMMUNICATING = ("paddle.distributed.communication.", "paddle.distributed.fleet.layers.mpu.mp_ops")


def install(any_version: bool) -> None:
    if _replace_parts.cache_info().currsize:
        return
    _private.check(any_version)
    if paddle.distributed.is_initialized():
        raise RuntimeError(
            "install: call it before init_parallel_env or fleet.init, "
            "which has already made a group on Paddle's own backend"
        )
    _replace_parts()


@functools.cache
def _replace_parts() -> None:
    for factory in (_private.new_process_group, _private.new_world_process_group):
        factory.replace(_new_process_group)
    _private.reducer.replace(Reducer)
    _backward.follow_passes()
    ring_ops.replace()
    refusals.add()
    cpu_builds.complete()
    _deep_ep.provide()
    _to_static.eager_modules.update(_COMMUNICATING)
    has_accelerator = paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu()
    if not has_accelerator and os.environ.get("PADDLE_DISTRI_BACKEND", "auto") == "auto":
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"  # or Paddle would make no process groups


def _new_process_group(
    backend: str,
    store: Any,
    rank: int,
    world_size: int,
    group_name: str,
    pg_options: Any,
    group_id: int = 0,
    **options: Any,
) -> ProcessGroup:
    # Ops in Paddle's C++ look a group up by its id. Except for Gloo, it connects only if they do.
    arguments = backend, store, rank, world_size, group_name, pg_options, group_id
    native = None if backend == "gloo" else _private.new_process_group(*arguments, **options)
    # `new_group` does not pass on which ranks of the job these are, and errors must name them so.
    ranks = sys._getframe(1).f_locals.get("ranks", range(world_size))
    return ProcessGroup(join(store, rank, [*ranks], group_id), native)
