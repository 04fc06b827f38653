"""What the fused matmuls' `call.params` say about their operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._contracts.backend import Call
from ..._contracts.params import Param
from ..._contracts.spec import BFLOAT16, FLOAT32, FLOATS, DType, Spec, widened
from ..._registry.steps import Argument, Options, operand_options
from ..formats import Format, fp8, mxfp8
from ..params import spec_at


class Operands(NamedTuple):
    """Which operands a call has. Its inputs are a's tensors, then b's, then the bias."""

    #: None for a plain operand.
    format_a: Format | None
    format_b: Format | None
    has_bias: bool
    trans_a: bool
    trans_b: bool
    return_gathered: bool

    @property
    def quantized_a(self) -> bool:
        return self.format_a is not None

    @property
    def quantized_b(self) -> bool:
        return self.format_b is not None

    @property
    def formats(self) -> list[Format]:
        return [format for format in (self.format_a, self.format_b) if format]

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Any]:
        first_b = 1 + self.quantized_a
        bias = inputs[-1] if self.has_bias else None
        return inputs[:first_b], inputs[first_b : first_b + 1 + self.quantized_b], bias


def _plain_dtypes(form: Operands, inputs: Sequence[Spec]) -> list[DType]:
    return [parts[0].dtype for parts in form.split(inputs)[:2] if len(parts) == 1]


def compute_dtype(form: Operands, inputs: Sequence[Spec], result: DType) -> DType:
    """The type that the GEMM takes, unless it takes FP8 itself."""
    plain = _plain_dtypes(form, inputs)
    if len(plain) == 2:
        return plain[0]
    if plain and plain != [BFLOAT16]:  # quantised values can overflow float16
        return widened(plain[0])
    # Tensor cores take bfloat16, and only a result of that type hides the rounding to it.
    is_exact = all(format.fits_bfloat16 for format in form.formats)
    return BFLOAT16 if is_exact or result == BFLOAT16 else FLOAT32


def is_token_major(form: Operands, inputs: Sequence[Spec]) -> bool:
    """Whether `trans_a` sums over an operand's tokens, where that is more than a transposition."""
    a, b, _ = form.split(inputs)
    blocked_across_k = form.quantized_a or (form.quantized_b and not form.trans_b)
    return form.trans_a and (blocked_across_k or len(a[0].shape) > 2 or len(b[0].shape) > 2)


def options_text(params: Mapping[str, Any]) -> str:
    """The options in use, on which ranks must agree even if the operand does not travel."""
    used = sorted({f.name for f in params["form"].formats if f is not mxfp8.FORMAT})
    if params["token_major"]:
        used.append("trans_a on a 3-D or quantised operand")
    return " and ".join(used)


@operand_options("all_gather_matmul", "matmul_reduce_scatter")
def _format_option(call: Call) -> Options:
    """MXFP8 is no option here: ranks may differ in whether an operand that stays is in it."""
    if fp8.FORMAT in call.params["form"].formats:
        yield "format", fp8.FORMAT.name


def partial_spec(product: Spec, inputs: Sequence[Spec], params: Mapping[str, Any]) -> Spec:
    """One rank's term of a sum. Rounding to a narrower result waits until after the sum."""
    form, compute = params["form"], params["compute_dtype"]
    # FP8 is widened only to be multiplied. In float32 its terms would double the bytes sent.
    if fp8.FORMAT in form.formats and _plain_dtypes(form, inputs) in ([], [BFLOAT16]):
        compute = BFLOAT16
    return product.like(dtype=max(product.dtype, compute, key=lambda dtype: dtype.itemsize))


def _check_form(form: Any, step: Call) -> Operands:
    if form is None:
        form = Operands(None, None, len(step.inputs) == 3, False, False, False)
    if not isinstance(form, Operands):
        raise TypeError(f"form must come from a fused matmul's call.params, not be {form!r}")
    count = 2 + form.quantized_a + form.quantized_b + form.has_bias
    if len(step.inputs) != count:
        raise ValueError(f"form={form} needs {count} inputs, not {len(step.inputs)}")
    return form


def _check_compute_dtype(dtype: Any, step: Call) -> Any:
    if dtype is None:
        dtype = compute_dtype(
            step.params["form"], step.inputs, spec_at(step.outputs, 0, "outputs").dtype
        )
    if dtype not in FLOATS:
        raise TypeError(f"compute_dtype must be the DType of a float, not {dtype!r}")
    return dtype


def _check_partial(partial: Any, step: Call) -> Spec:
    share = spec_at(step.outputs, 0, "outputs")
    product = share.resized(0, share.shape[0] * step.size)
    if partial is None:
        return partial_spec(product, step.inputs, step.params)
    if not isinstance(partial, Spec) or partial.shape != product.shape:
        raise ValueError(f"partial must be a Spec of shape {list(product.shape)}, not {partial}")
    return partial


GATHER_PARAMS = {
    "form": Argument(None, _check_form),
    "compute_dtype": Argument(None, _check_compute_dtype),
    "token_major": Param(False, lambda _, step: is_token_major(step.params["form"], step.inputs)),
}
SCATTER_PARAMS = {**GATHER_PARAMS, "partial": Argument(None, _check_partial)}
