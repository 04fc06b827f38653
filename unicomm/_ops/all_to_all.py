"""All-to-all: each rank cuts its tensors along one dimension and joins arrivals along another."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._call.checks import dimension, keywords, lengths, require_lengths, split
from .._call.node import Node
from .._call.outputs import admit_unsized_out
from .._call.plan import Plan
from .._call.request import ASKING
from .._call.run import run
from .._contracts.arguments import integer
from .._contracts.backend import Call, PointerRunner, Route, Runner
from .._contracts.op import Checked, Gradients, Op, Site, Tensors
from .._contracts.params import MISSING, Param
from .._contracts.spec import INT64, Spec, Tensor
from .._groups.resolving import resolve
from .._registry.steps import Argument, portable
from .exchange import exchange, slices, spans
from .formats import Format, format_of

_MAX_TENSORS = 64


def all_to_all(
    x: Any,
    *,
    split_dim: int = 0,
    concat_dim: int = 0,
    send_sizes: Sequence[int] | None = None,
    recv_sizes: Sequence[int] | None = None,
    out: Any = None,
    group: Any = None,
) -> Any:
    """Cuts `x` into W slices, sends slice p to rank p, and joins the slices that arrive.

    With `send_sizes` but no `recv_sizes`, the ranks first exchange their sizes, so on a GPU the
    host waits for the device. `out` is checked before that, except for its length along
    `concat_dim`.

    Args:
        x: A tensor of any dtype, or a tuple or list of up to 64 that travel as one exchange.
        split_dim: The dimension to cut along.
        concat_dim: The dimension along which the arrivals join, in rank order.
        send_sizes: The W slices' lengths along `split_dim`. By default they are equal. If the two
            dims differ, all ranks must pass the same list.
        recv_sizes: The W arrivals' lengths along `concat_dim`.
        out: Where to write the result.
        group: The ranks that take part. By default, `init()`.

    Returns:
        A tensor in the dtype of `x`, or a tuple if `x` is a tuple or list.

    Gradient:
        The same exchange in reverse.

    Raises:
        ValueError: W does not divide the length along `split_dim`, the sizes do not match `x`, or
            they cut through the blocks of an `FP8` or `MXFP8`.

    Examples:
        >>> x = np.arange(4) + 10 * rank
        >>> uc.all_to_all(x)  # rank 1 gets [2, 3, 12, 13]
        array([ 0,  1, 10, 11])
        >>> uc.all_to_all(x, send_sizes=[1, 3])
        array([ 0, 10])
    """
    args = (x, split_dim, concat_dim, send_sizes, recv_sizes)
    if send_sizes is None or recv_sizes is not None:
        return run(_ALL_TO_ALL, group, args, out)
    if group is ASKING:
        return run(_SIZES, group, args, state=out)
    group = resolve(group)

    def sizes_then_data() -> Any:
        sizes = run(_SIZES, group, args, state=out).tolist()
        group._owner.monitor.check()  # a device that gave up has left garbage
        return run(_ALL_TO_ALL, group, (*args[:-1], sizes), out)

    return group._owner.together("all_to_all", sizes_then_data)


class Cut(NamedTuple):
    """How one tensor is split and joined."""

    split_dim: int
    concat_dim: int
    send_sizes: tuple[int, ...]
    recv_sizes: tuple[int, ...]

    def output(self, x: Spec, rank: int) -> Spec:
        piece = x.resized(self.split_dim, self.send_sizes[rank])
        return piece.resized(self.concat_dim, sum(self.recv_sizes))


def even_cut(name: str, x: Spec, split_dim: int, concat_dim: int, size: int) -> Cut:
    send = split(name, x, split_dim, size)
    recv = send if split_dim == concat_dim else (x.shape[concat_dim],) * size
    return Cut(split_dim, concat_dim, send, recv)


def cuts_param(split_dim: int, concat_dim: int) -> Param:
    """A step's `cuts`. By default every tensor is cut evenly along these dims."""

    def check(cuts: Any, step: Call) -> Any:
        if cuts is None and "tell" in step.params:  # the exchange of sizes, which cuts nothing
            return MISSING
        if cuts is None:
            cuts = [(split_dim, concat_dim, None, None)] * len(step.inputs)
        if not isinstance(cuts, Sequence) or not len(cuts) == len(step.inputs) == len(step.outputs):
            raise ValueError(
                f"cuts must be a list with one for each input and output, not {cuts!r}"
            )
        return [_checked_cut(index, cut, step) for index, cut in enumerate(cuts)]

    return Argument(None, check)


def _checked_cut(index: int, cut: Any, step: Call) -> Cut:
    if not isinstance(cut, Sequence) or len(cut) != len(Cut._fields):
        raise TypeError(f"cuts[{index}] must be ({', '.join(Cut._fields)}), not {cut!r}")

    def side(operand: str, spec: Spec, dim_at: int, sizes_at: int) -> tuple[int, tuple[int, ...]]:
        dim_name, sizes_name = (f"cuts[{index}].{Cut._fields[at]}" for at in (dim_at, sizes_at))
        dim = dimension(dim_name, integer(dim_name, cut[dim_at]), operand, spec)
        sizes = lengths(sizes_name, cut[sizes_at])
        return dim, split(operand, spec, dim, step.size, sizes_name, sizes)

    split_dim, send_sizes = side("the input", step.inputs[index], 0, 2)
    concat_dim, recv_sizes = side("the output", step.outputs[index], 1, 3)
    return Cut(split_dim, concat_dim, send_sizes, recv_sizes)


class Transposing(Op):
    """An op whose params hold `cuts`, one for each tensor."""

    twice_differentiable = True

    def checked(
        self, site: Site, inputs: Sequence[Spec], cuts: list[Cut], text: str, is_even: bool = True
    ) -> Checked:
        """`is_even` must hold on all ranks or none. One rank's cuts do not show that."""
        outputs = [cut.output(x, site.rank) for x, cut in zip(inputs, cuts, strict=True)]
        return Checked(outputs, {"cuts": cuts, "is_even": is_even}, text)

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        cuts = node.call.params["cuts"]
        moving = [index for index, grad in enumerate(grads) if grad is not None]
        tensors = tuple(grads[index] for index in moving)
        back = tuple(Cut(c[1], c[0], c[3], c[2]) for c in (cuts[index] for index in moving))
        arguments = tensors, node.call.params.get("is_even", False), back
        returned = dict(zip(moving, run(_RETURN, node.group, arguments), strict=True))
        return [returned.get(index) for index in range(len(grads))]


def transpose_by_exchange(call: Call) -> Runner:
    params = {"routes": _routes(call), "knows_longest": call.params.get("is_even", False)}
    move: Any = call.step("exchange", call.inputs, call.outputs, **params)
    if reroute := getattr(move, "rerouted", None):
        move.resized = lambda other: reroute(_routes(other))
    return move  # type: ignore[no-any-return]


def _routes(call: Call) -> list[Route]:
    return [
        Route(at, at, slices(x, c.split_dim, c.send_sizes), slices(y, c.concat_dim, c.recv_sizes))
        for at, (x, y, c) in enumerate(
            zip(call.inputs, call.outputs, call.params["cuts"], strict=True)
        )
    ]


class _AllToAll(Transposing):
    name = "all_to_all"

    def bind(
        self, x: Any, split_dim: int, concat_dim: int, send_sizes: Any, recv_sizes: Any
    ) -> tuple[Tensors, tuple[Hashable, ...]]:
        several = isinstance(x, (tuple, list))
        if several and not 0 < len(x) <= _MAX_TENSORS:
            raise ValueError(f"x must hold 1 to {_MAX_TENSORS} tensors, not {len(x)}")
        return x if several else (x,), (
            several and (format_of(x) or True),
            integer("split_dim", split_dim),
            integer("concat_dim", concat_dim),
            lengths("send_sizes", send_sizes),
            lengths("recv_sizes", recv_sizes),
        )

    def operand_names(self, count: int, several: bool, *values: Any) -> Sequence[str]:
        return [f"x[{index}]" for index in range(count)] if several else ["x"]

    def check(
        self,
        site: Site,
        inputs: Sequence[Spec],
        several: Format | bool,
        split_dim: int,
        concat_dim: int,
        send_sizes: tuple[int, ...] | None,
        recv_sizes: tuple[int, ...] | None,
    ) -> Checked:
        cuts, texts, even = [], [], send_sizes is None and recv_sizes is None
        for name, x in zip(self.operand_names(len(inputs), bool(several)), inputs, strict=True):
            cut_dim = dimension("split_dim", split_dim, name, x)
            join_dim = dimension("concat_dim", concat_dim, name, x)
            send = split(name, x, cut_dim, site.size, "send_sizes", send_sizes)
            own = send[site.rank] if cut_dim == join_dim else x.shape[join_dim]
            recv = (own,) * site.size if recv_sizes is None else recv_sizes
            require_lengths("recv_sizes", recv, site.size)
            if recv[site.rank] != own:
                raise ValueError(
                    f"recv_sizes={list(recv)} expects length {recv[site.rank]} from rank "
                    f"{site.rank} itself, but its slice of {name} {x} has length {own}"
                )
            cuts.append(Cut(cut_dim, join_dim, send, recv))
            # Arrivals can join along another dim only if every rank cuts alike.
            common = None if even or cut_dim == join_dim else send
            texts.append(
                (x.text() if even else x.text(join_dim))
                + keywords(split_dim=cut_dim, concat_dim=join_dim, send_sizes=common)
            )
        if isinstance(several, Format):
            several.require_whole_blocks(inputs[0], cuts[0].split_dim, cuts[0].send_sizes)
            several.require_whole_blocks(inputs[0], cuts[0].concat_dim, cuts[0].recv_sizes)
        checked = self.checked(site, inputs, cuts, "; ".join(texts), even)
        checked.params["several"] = bool(several)
        return checked

    def _family(self, several: bool, split_dim: int, concat_dim: int, *sizes: Any) -> Hashable:
        """The uneven exchange of one tensor's rows, as an MoE layer makes it."""
        return True if not (several or split_dim or concat_dim or None in sizes) else None

    def _resized(self, model: Call, inputs: Sequence[Spec], *values: Any) -> Checked | None:
        (x,), (sends, recvs) = inputs, values[3:]
        if not _are_valid(sends, recvs, model) or sum(sends) != x.shape[0]:
            return None
        params = {"cuts": [Cut(0, 0, sends, recvs)], "several": False}
        return Checked([x.resized(0, sum(recvs))], params, "")

    def _refit(self, call: Call, runner: Runner) -> Callable[..., Any] | None:
        if type(runner) is not PointerRunner or not (reroute := getattr(runner, "rerouted", None)):
            return None
        row = call.inputs[0].resized(0, 1)
        unit, allocate = row.nbytes, call.framework.allocator_of_rows(row)

        def refit(args: tuple[Any, ...], nbytes: int, out_bytes: int | None) -> Any:
            sends, recvs = args[3:]
            fits = nbytes == unit * sum(sends) and out_bytes in (None, unit * (rows := sum(recvs)))
            if not (unit and fits and _are_valid(sends, recvs, call)):
                return None
            move = reroute([Route(0, 0, spans(sends, unit), spans(recvs, unit))])
            return move.function, [partial(allocate, rows)]

        return refit

    def result(self, call: Call, outputs: Tensors) -> Any:
        return tuple(outputs) if call.params["several"] else outputs[0]


def _are_valid(sends: Sequence[int], recvs: Sequence[int], call: Call) -> bool:
    has_all = len(sends) == len(recvs) == call.size
    return has_all and min(*sends, *recvs) >= 0 and sends[call.rank] == recvs[call.rank]


class _Sizes(_AllToAll):
    """The first half of an all-to-all without `recv_sizes`: finds them."""

    differentiable = False
    _is_operator = False

    def check(self, site: Site, inputs: Sequence[Spec], *values: Any) -> Checked:
        checked = super().check(site, inputs, *values)
        cuts = checked.params["cuts"]
        told = {
            cut.send_sizes if cut.split_dim == cut.concat_dim else cut.recv_sizes for cut in cuts
        }
        if len(told) > 1:
            raise ValueError(
                f"with send_sizes, the tensors must have one length along concat_dim, "
                f"not {', '.join(map(str, inputs))}"
            )
        results = [(y, cut.concat_dim) for y, cut in zip(checked.outputs, cuts, strict=True)]
        params = {"tell": told.pop(), "results": results, "then": checked}
        return Checked([], params, f"sizes for {checked.text}")

    def _explained(self, plan: Plan) -> tuple[Call, None]:
        then = plan.call.params["then"]
        return replace(plan.call, outputs=then.outputs, params=then.params), None

    def admit(self, plan: Plan, tensors: Tensors, out: Any) -> int:
        admit_unsized_out(plan.framework, out, plan.call.params["results"])
        return 0

    def result(self, call: Call, outputs: Tensors) -> Any:
        return outputs[0]


@portable("all_to_all", cuts=cuts_param(0, 0))
def _all_to_all(call: Call) -> Runner:
    if "cuts" in call.params:
        return transpose_by_exchange(call)
    framework, table = call.framework, call.inputs[0].like([call.size], INT64)
    each = spans([1] * call.size, INT64.itemsize)
    move = exchange(call, [table], [table], [each], [each])

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        outputs.append(framework.empty(table))
        move([framework.from_ints(call.params["tell"], call.device)], outputs)

    return run


class _Return(Transposing):
    """The backward pass of any transposing op."""

    name = "all_to_all"

    def bind(self, tensors: Tensors, is_even: bool, cuts: tuple[Cut, ...]) -> Any:
        return tensors, (is_even, *cuts)

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return ["gradient"] * count

    def check(self, site: Site, inputs: Sequence[Spec], is_even: bool, *cuts: Cut) -> Checked:
        texts = (x.text(*cut[:2]) for x, cut in zip(inputs, cuts, strict=True))
        return self.checked(site, inputs, list(cuts), f"gradients {', '.join(texts)}", is_even)

    def result(self, call: Call, outputs: Tensors) -> Any:
        return outputs


_ALL_TO_ALL, _SIZES, _RETURN = _AllToAll(), _Sizes(), _Return()
