"""MoE routes for a backend that moves rows straight between tokens and experts.

Every rank gathers all ids and sorts out its own experts' slots. The result, `places`, says for each
token of each rank which local rows it fills. The backend's steps `spread_rows` and `collect_rows`
need little else. docs/plugins.md has their contracts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..._contracts.backend import Call
from ..._contracts.kernels import Buckets
from ..._contracts.params import Param
from ..._contracts.spec import FLOAT32, FLOATS, INT32, Spec, Tensor
from ..._engine.checks import lengths, split
from ..._registry.steps import declare_step
from .. import mxfp8
from ..exchange import exchange, spans, whole
from ..params import a_count, one_of, spec_at
from .routes import LAYOUTS, MAX_SLOTS, MINUS_ONE, MakeRoutes, Routes


def _check_sizes(sizes: Any, step: Call) -> tuple[int, ...]:
    places = spec_at(step.inputs, 1, "inputs")
    return split("places", places, 0, step.size, "sizes", lengths("sizes", sizes))


def _check_top_k(top_k: Any, step: Call) -> int:
    ids = spec_at(step.inputs, 2, "inputs")
    if top_k not in (None, ids.shape[-1]):
        raise ValueError(f"top_k={top_k!r}, but ids is {ids}")
    return ids.shape[-1]


_SIZES = Param(None, _check_sizes)
declare_step("spread_rows", sizes=_SIZES)
declare_step(
    "collect_rows",
    sizes=_SIZES,
    top_k=Param(None, _check_top_k),
    experts_per_rank=a_count("experts_per_rank", least=1),
    layout=one_of("layout", LAYOUTS),
)


def _collect_params(dispatch: Call) -> dict[str, Any]:
    params = dispatch.params
    return {"experts_per_rank": params["num_experts"] // dispatch.size, "layout": params["layout"]}


class DirectRoutes(Routes):
    @staticmethod
    def plan(call: Call) -> MakeRoutes | None:
        # Token counts differ by rank, so the steps are asked about a dispatch of none.
        x, ids = call.inputs[0].resized(0, 0), call.inputs[1].resized(0, 0).like(dtype=INT32)
        places = ids if call.params["layout"] == "expert" else ids.resized(1, 1)
        rows = mxfp8.quantized_specs(x) if call.params["quant"] else [x]
        spreading = [x, places, ids.like([0])], rows
        y = x if x.dtype in FLOATS else x.like(dtype=FLOAT32)
        if not (
            call.has_step("collect_rows", [y, places, ids], [y], **_collect_params(call))
            and call.has_step("spread_rows", *spreading)
        ):
            return None
        call.step("spread_rows", *spreading)  # compiles now, and not while peers spin
        return partial(DirectRoutes, call)

    def __init__(self, call: Call, ids: Tensor, check: Callable[[], None]) -> None:
        super().__init__(call, ids)
        self._check, framework = check, self._framework
        if self._limit is None:
            (counts,) = self._gather(
                [framework.from_ints([self._tokens], call.device)], [1] * call.size
            )
            self._sizes: Sequence[int] = self._read(counts)
            for rank, tokens in enumerate(self._sizes):
                if tokens < 0 or (rank == call.rank and tokens != self._tokens):
                    raise self._impossible(f"{tokens} tokens on rank {rank}", [rank])
            if sum(self._sizes) * max(self._top_k, 1) > MAX_SLOTS:
                raise OverflowError(f"moe_dispatch: the ranks have more than {MAX_SLOTS} slots")
            return
        self._sizes = [self._limit] * call.size

    def dispatch(self, x: Tensor, weights: Tensor) -> list[Tensor]:
        ids, top_k, everyone = self._ids, self._top_k, sum(self._sizes)
        if self._limit is not None and self._tokens < self._limit:
            ids, weights = self._padded(ids, unused_ids=True), self._padded(weights)
        ids, weights = self._gather([ids, weights], self._sizes)
        first = self.call.rank * self._local
        experts = self._experts = self._sort(ids, Buckets(first, 1, self._local), everyone * top_k)
        rows = experts
        if not self._by_expert:
            rows = self._sort(ids, Buckets(first, self._local, 1, by_token=True), everyone)
        self._places, self._order = rows.position, rows.order
        self.rows = sum(self._read(rows.counts)) if self._limit is None else self._most_rows
        if self._by_expert:
            ids = self._take_slots(experts.keys, rows.order, (self.rows, 1), MINUS_ONE)
            weights = self._take_slots(weights, rows.order, (self.rows, 1))
        else:
            ids = self._take(experts.keys, rows.order, (self.rows, top_k), MINUS_ONE)
            weights = self._take(self._local_slots(weights), rows.order, (self.rows, top_k))
        return [*self._spread(x, bool(self.call.params["quant"])), ids, weights, experts.counts]

    def spread(self, tokens: Tensor) -> Tensor:
        return self._spread(tokens, False)[0]

    def combine(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        inputs = [rows, self._places, self._ids, *([] if weights is None else [weights])]
        out = self._framework.spec(rows).resized(0, self._tokens)
        params = _collect_params(self.call)
        return self._run("collect_rows", inputs, [out], sizes=self._sizes, **params)[0]

    def return_weights(self, weights: Tensor) -> Tensor:
        shape = sum(self._sizes), self._top_k
        if self._by_expert:
            table = self._take_slots(weights, self._places, shape)
        else:
            table = self._local_slots(self._take(weights, self._places, shape))
        # Each slot is 0 on all ranks but its expert's.
        mine = self._spec((self._sizes[self.call.rank], self._top_k), FLOAT32)
        (returned,) = self._run("reduce_scatter", [table], [mine], sizes=self._sizes)
        return returned[: self._tokens]

    def _padded(self, slots: Tensor, unused_ids: bool = False) -> Tensor:
        """`max_tokens` rows, filled on the device, as a graph cannot copy from the host."""
        framework = self._framework
        padded = framework.zeros(framework.spec(slots).resized(0, self._limit))
        if unused_ids and self._top_k:  # only integers: mixed precision could recast a float sum
            padded = padded - 1
        if self._tokens and self._top_k:
            framework.copy(padded[: self._tokens], slots)
        return padded

    def _spread(self, x: Tensor, quantized: bool) -> list[Tensor]:
        rows = self._framework.spec(x).resized(0, self.rows)
        outputs = mxfp8.quantized_specs(rows) if quantized else [rows]
        return self._run("spread_rows", [x, self._places, self._order], outputs, sizes=self._sizes)

    def _gather(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        sources = [*map(self._framework.spec, tensors)]
        targets = [spec.resized(0, sum(sizes)) for spec in sources]
        sends = [whole(spec, len(sizes)) for spec in sources]
        recvs = [spans(sizes, spec.resized(0, 1).nbytes) for spec in sources]
        outputs = [*map(self._framework.empty, targets)]
        exchange(self.call, sources, targets, sends, recvs)(tensors, outputs)
        return outputs

    def _run(
        self, op: str, inputs: Sequence[Tensor], specs: Sequence[Spec], /, **params: Any
    ) -> list[Tensor]:
        outputs = [*map(self._framework.empty, specs)]
        self.call.step(op, [*map(self._framework.spec, inputs)], specs, **params)(inputs, outputs)
        return outputs

    def _read(self, counts: Tensor) -> list[int]:
        self._kernels.synchronize()
        self._check()  # a device that gave up has left garbage
        return list(counts.tolist())
