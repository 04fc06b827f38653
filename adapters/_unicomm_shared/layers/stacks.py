"""Recognises a module of stacked experts that `moe_mlp` can run in its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unicomm.plugin import Tensor

from .toolkit import Toolkit

#: Ours, and those of transformers.
_NAMES = (("gate_up", "down"), ("gate_up_proj", "down_proj"))
_ACTIVATION_NAMES = ("act_fn", "activation")
#: What transformers says of its experts, and the values that `moe_mlp` has.
_DECLARED = {
    "has_gate": True,
    "has_bias": False,
    "is_concatenated": True,
    "is_transposed": False,
    "has_post_expert_norm": False,
}
#: The sizes of the gate's inputs in a trial. The larger one passes any clamp in use.
_TRIAL_SIZES = (1.0, 30.0)
#: How far rounding can move a trial's result, as a share of its norm.
ROUNDING_IN_16_BITS, _ROUNDING_IN_32_BITS = 0.03, 1e-4


class Stacks(NamedTuple):
    """The names of a module's two weights, and its activation."""

    gate_up: str
    down: str
    activation: str


class OtherExpertsError(TypeError):
    """It says how a module differs from what `moe_mlp` computes."""


def activations(kit: Toolkit) -> dict[str, Any]:
    functional, tanh = kit.namespace.nn.functional, kit.namespace.tanh
    return {
        "silu": functional.silu,
        "gelu": functional.gelu,
        "gelu_tanh": lambda x: x / 2 * (1 + tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    }


def as_rows(message: Callable[[str], str], x: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
    """The arguments of a call of the experts, with one dim of tokens."""
    # In Paddle, `topk` gives ids that ask for a gradient, and `flatten` crashes if they get none.
    given = x, ids.detach(), weights
    if len({tuple(tensor.shape[:-1]) for tensor in given if tensor.ndim > 2}) > 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in given)
        raise ValueError(message(f"x, ids and weights must agree in their tokens, not be {shapes}"))
    return [tensor.flatten(0, -2) if tensor.ndim > 2 else tensor for tensor in given]


def recognise(kit: Toolkit, module: Any, activation: str | None = None) -> Stacks:
    """`activation` is for a module that does not show its own."""
    held = dict(module.named_parameters()) | dict(module.named_buffers())
    names = next((pair for pair in _NAMES if {*pair} == {*held}), None)
    if names is None:
        wanted = ", or ".join(" and ".join(pair) for pair in _NAMES)
        raise OtherExpertsError(f"it must hold only {wanted}, not {', '.join(held) or 'nothing'}")
    gate_up, down = (list(held[name].shape) for name in names)
    if len(down) != 3 or gate_up != [down[0], 2 * down[2], down[1]]:
        raise OtherExpertsError(
            f"its weights must be [E, 2I, H] and [E, H, I], not {gate_up, down}"
        )
    if others := [name for name, _ in module.named_children() if name not in _ACTIVATION_NAMES]:
        raise OtherExpertsError(f"it also has {', '.join(others)}")
    for name, value in _DECLARED.items():
        if getattr(module, name, value) != value:
            raise OtherExpertsError(f"it has {name}={getattr(module, name)}")
    if is_declared(module) and module._apply_gate.__name__ != "_default_apply_gate":
        raise OtherExpertsError("it has a gate of its own")
    return Stacks(*names, activation or _activation_of(kit, module))


def try_to_recognise(kit: Toolkit, module: Any) -> Stacks | None:
    """None unless transformers or a trial shows that `moe_mlp` computes the same."""
    try:
        stacks = recognise(kit, module)
    except OtherExpertsError:
        return None
    return stacks if is_declared(module) or passes_trial(kit, module, stacks) else None


def is_declared(module: Any) -> bool:
    """Whether transformers vouches for its form. It swaps their `forward` on the same grounds."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def passes_trial(kit: Toolkit, module: Any, stacks: Stacks) -> bool | None:
    """Whether the module's `forward` is the formula on two tokens. None if values cannot tell."""
    was_training = module.training
    try:
        for mode in (False, True):
            module.training = mode
            if not (passes := _passes_in_one_mode(kit, module, stacks)):
                return passes
        return True
    finally:
        module.training = was_training


def _passes_in_one_mode(kit: Toolkit, module: Any, stacks: Stacks) -> bool | None:
    fw, (gate_up, down) = kit.namespace, (getattr(module, name) for name in stacks[:2])
    if not (kit.has_values(gate_up) and kit.has_values(down)):
        return None
    count, _, hidden_size = gate_up.shape
    ids, weights = [0, count - 1][:count], [0.75, 0.5][:count]

    def tensor(values: Any, dtype: Any) -> Tensor:
        return kit.cast(kit.from_numpy(np.array(values), gate_up), dtype)

    with fw.no_grad():
        chosen = [[kit.cast(w[e], fw.float32) for w in (gate_up, down)] for e in ids]
        gain = float(chosen[0][0].square().sum(-1).mean()) ** 0.5
        if not 0 < gain < np.inf:
            return None
        noise = np.random.default_rng(0).standard_normal((len(_TRIAL_SIZES), hidden_size))
        x = tensor((noise.T * _TRIAL_SIZES / gain).T.astype(np.float32), gate_up.dtype)
        found = module.forward(x, tensor([ids] * 2, fw.int64), tensor([weights] * 2, x.dtype))
        expected = 0
        for weight, (first, second) in zip(weights, chosen, strict=True):
            gate, up = (kit.cast(x, fw.float32) @ first.T).chunk(2, -1)
            expected += weight * (activations(kit)[stacks.activation](gate) * up) @ second.T
        rounding = ROUNDING_IN_16_BITS if _rounds(kit, x, gate_up[0]) else _ROUNDING_IN_32_BITS
        found, wanted = (kit.to_numpy(kit.cast(y, fw.float32)) for y in (found, expected))
    sizes = np.linalg.norm(wanted, axis=-1)
    if not sizes.all():
        return None
    return found.shape == wanted.shape and bool(
        (np.linalg.norm(found - wanted, axis=-1) < rounding * sizes).all()
    )


def _rounds(kit: Toolkit, x: Tensor, weight: Tensor) -> bool:
    """Whether products have less than float32's precision, as under autocast and TF32 too."""
    product = (x @ weight.T)[:, :8]
    x, weight, product = (kit.to_numpy(t).astype(np.float64) for t in (x, weight[:8], product))
    return bool(np.linalg.norm(product - x @ weight.T) > 1e-5 * np.linalg.norm(product))


def _activation_of(kit: Toolkit, module: Any) -> str:
    own = next((getattr(module, n) for n in _ACTIVATION_NAMES if hasattr(module, n)), "silu")
    if callable(own):
        points = kit.namespace.linspace(-20, 20, 81, dtype=kit.namespace.float32, device="cpu")
        values = own(points.clone())
        for name, function in activations(kit).items():
            if float((function(points) - values).abs().max()) < 1e-5:
                return name
    elif own in activations(kit):
        return str(own)
    raise OtherExpertsError(f"its activation {own!r} is none of {', '.join(activations(kit))}")
