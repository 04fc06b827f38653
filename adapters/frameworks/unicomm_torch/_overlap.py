"""What a started op needs: the caller's modes on CPU, and streams on a device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from unicomm.plugin import Streams, Tensor, ThreadState, reraise_interrupt

from ._modes import unwatched

T = TypeVar("T")

_autograd = torch._C._autograd


class TorchThreadState(ThreadState):
    def __init__(self, inputs: Sequence[Tensor], needs_grad: bool) -> None:
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._autocast = _autocast_state()
        # A checkpoint tells saved tensors apart by their order, and stops at the last of them.
        self.saves_in_order = needs_grad and _saved_tensor_hooks() is not None
        self._number = _take_sequence_number() if needs_grad else None
        self._earlier_nodes = {tensor.grad_fn for tensor in inputs}

    def run(self, call: Callable[[], T]) -> T:
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch._C._InferenceMode(self._inference))
            modes.enter_context(torch.set_grad_enabled(self._grad))
            if self._autocast != _autocast_state():
                modes.enter_context(torch.autocast("cpu", *self._autocast))
            modes.enter_context(_without_saved_tensor_hooks())
            first = _autograd._get_sequence_nr()
            result = unwatched(call)
        if self._number is not None:
            self._renumber(result, range(first, _autograd._get_sequence_nr()))
        self._earlier_nodes.clear()
        return result

    def _renumber(self, result: Any, made: range) -> None:
        """Gives the call's nodes the place in the backward pass that a direct call's would have.

        The engine runs the highest number first, and each thread counts for itself. Ranks
        that start different calls would otherwise make their backward calls in different orders.
        """
        nodes = [leaf.grad_fn for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        seen = {None, *self._earlier_nodes}
        while nodes:
            if (node := nodes.pop()) not in seen and node._sequence_nr() in made:
                seen.add(node)
                node._set_sequence_nr(self._number)
                nodes += (source for source, _ in node.next_functions)


def _autocast_state() -> tuple[Any, bool]:
    return torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")


def _saved_tensor_hooks() -> Any:
    return _autograd._top_saved_tensors_default_hooks(True)


@contextlib.contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """The thread that runs a started op may be inside a checkpoint that the op is no part of."""
    with contextlib.ExitStack() as restore:
        while (hooks := _saved_tensor_hooks()) is not None:
            _autograd._pop_saved_tensors_default_hooks()
            restore.callback(_autograd._push_saved_tensors_default_hooks, *hooks)
        yield


@functools.cache
def _leaf() -> Tensor:
    return torch.empty(0, device="cpu", requires_grad=True)


def _take_sequence_number() -> int:
    """Only making a node moves the count."""
    return int(_leaf().view(0).grad_fn._sequence_nr())


class TorchStreams(Streams):
    def __init__(self, module: Any, ordinal: int) -> None:
        """`module` is torch.cuda, or another device's counterpart."""
        self._module, self._ordinal = module, ordinal
        self._is_capturing = getattr(module, "is_current_stream_capturing", lambda: False)

    def new(self) -> Any:
        # torch deals streams from small pools. A program's own come from the ordinary one.
        return self._module.Stream(self._ordinal, priority=-1)

    def current(self) -> Any:
        return self._module.current_stream(self._ordinal)

    def call_on(self, stream: Any, current: Any, call: Callable[[], T]) -> T:
        # torch's own context manager looks the streams up again, at several times the cost.
        module = self._module
        ordinal = module.current_device()
        try:
            module.set_stream(stream)
            return call()
        finally:
            module.set_stream(current)
            if ordinal != self._ordinal:  # setting a stream sets its device too
                module.set_device(ordinal)

    def mark(self, stream: Any) -> Any:
        return stream.record_event()

    def is_capturing(self) -> bool:
        return bool(self._is_capturing())

    def protect(self, tensor: Tensor, stream: Any) -> bool:
        if tensor.is_cpu or tensor.is_meta or tensor.layout != torch.strided:
            return False
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return False
        tensor.record_stream(stream)
        return True


def _switch_to(stream: Any) -> Callable[[], object]:
    identity = stream.stream_id, stream.device_index, stream.device_type
    return functools.partial(torch._C._cuda_setStream, *identity)


class CudaStreams(TorchStreams):
    """The same through torch's C functions. Their Python wrappers take microseconds each."""

    def __init__(self, ordinal: int, is_external: Callable[[], bool]) -> None:
        super().__init__(torch.cuda, ordinal)
        torch.cuda.init()
        self._is_external = is_external
        self._is_capturing = torch._C._cuda_isCurrentStreamCapturing
        self._by_handle: dict[int, Any] = {}
        self._spare_events: list[Any] = []
        event, current_id = torch._C._CudaEventBase, torch._C._cuda_getCurrentRawStream
        self._calls = (
            functools.partial(current_id, ordinal),
            ((self._is_capturing, False), (torch._C._cuda_getDevice, ordinal)),
            _switch_to,
            *(event, event.record, event.wait, event.query, torch.Tensor.record_stream),
        )

    def current(self) -> Any:
        handle = torch._C._cuda_getCurrentRawStream(self._ordinal)
        if handle not in self._by_handle:
            self._by_handle[handle] = torch.cuda.current_stream(self._ordinal)
        return self._by_handle[handle]

    def call_on(self, stream: Any, current: Any, call: Callable[[], T]) -> T:
        ordinal, set_stream = torch._C._cuda_getDevice(), torch._C._cuda_setStream
        try:
            set_stream(stream.stream_id, stream.device_index, stream.device_type)
            return call()
        finally:
            set_stream(current.stream_id, current.device_index, current.device_type)
            if ordinal != self._ordinal:
                torch.cuda.set_device(ordinal)

    def mark(self, stream: Any) -> Any:
        event = torch._C._CudaEventBase()
        event.record(stream)
        return event

    def hold(self, stream: Any, event: Any) -> None:
        event.wait(stream)

    def follow(self, stream: Any, other: Any) -> None:
        try:
            event = self._spare_events.pop()  # so no other thread records it meanwhile
        except IndexError as error:
            reraise_interrupt(error)
            event = torch._C._CudaEventBase()
        event.record(other)
        event.wait(stream)  # for the place that it marks now, whatever it marks later
        self._spare_events.append(event)

    def is_borrowed(self) -> bool:
        return self._is_external()
