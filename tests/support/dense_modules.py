"""One-process modules in a rank's framework, with weights from `me.rng`, on which ranks agree."""

import copy
import functools
import importlib

import numpy as np

from tensors import LAYOUTS

HIDDEN = 6


def module_class(me):
    nn = me.kit.module.nn
    return nn.Module if me.framework == "torch" else nn.Layer


def linear(me, inputs, outputs, bias=True, dtype="float32"):
    fw, weight = me.kit.module, me.random([outputs, inputs], dtype) / inputs**0.5
    if me.framework == "torch":
        layer = fw.nn.Linear(inputs, outputs, bias, me.device)
    else:
        layer, weight = fw.nn.Linear(inputs, outputs, bias_attr=bias), weight.T
    layer.to(dtype=me.kit.dtype(dtype))
    state = {"weight": weight.astype(dtype), "bias": me.random([outputs], dtype)}
    load(me, layer, {name: me.tensor(state[name]) for name in layer.state_dict()})
    return layer


def load(me, module, state):
    (module.load_state_dict if me.framework == "torch" else module.set_state_dict)(state)


def sequence(me, *layers):
    """The layers with a tanh between each two."""
    nn = me.kit.module.nn
    return nn.Sequential(*[part for layer in layers for part in (nn.Tanh(), layer)][1:])


def moe(me, experts, top_k, normalize=True, shunned=()):
    """Runs every expert on every token. No token picks one of the `shunned`."""
    fw = me.kit.module

    class DenseMoE(module_class(me)):
        def forward(self, x):
            odds = fw.nn.functional.softmax(self.gate(x), -1)
            ranking = np.argsort(np.argsort(-me.numpy(odds), -1), -1)
            gates = odds * me.tensor((ranking < self.top_k).astype("float32"))
            if self.norm_topk_prob:
                gates = gates / gates.sum(-1).unsqueeze(-1)
            outputs = fw.stack([expert(x) for expert in self.experts], -1)
            return (outputs * gates.unsqueeze(-2)).sum(-1)

    dense = DenseMoE()
    dense.top_k, dense.norm_topk_prob, dense.gate = top_k, normalize, linear(me, HIDDEN, experts)
    penalty = me.tensor(np.isin(np.arange(experts), shunned) * np.float32(40))
    load(me, dense.gate, {"weight": dense.gate.weight, "bias": dense.gate.bias.detach() - penalty})
    members = [sequence(me, linear(me, HIDDEN, 5), linear(me, 5, HIDDEN)) for _ in range(experts)]
    dense.experts = (fw.nn.ModuleList if me.framework == "torch" else fw.nn.LayerList)(members)
    return dense


def forward_and_backward(me, module, x, grad, layout="dense"):
    """The output and x's gradient, for the loss `sum(output * grad)`."""
    x = me.tensor(x, layout, grad=True)
    y = module(x)
    y.backward(me.kit.cast(me.tensor(grad), me.numpy(y).dtype.name))
    return y, x.grad


def part(me, array, axis, sizes=None):
    """This rank's slice. With no axis, the whole. By default the lower ranks get one more."""
    if axis is None:
        return array
    return np.array_split(array, me.size if sizes is None else np.cumsum(sizes), axis)[me.rank]


def assert_acts_alike(me, module, dense, x, grad, cut_x, cut_y, dtype="float32", precision=None):
    """Compares the outputs and x's gradients, where the cuts give this rank's part of each."""
    y, grad_x = map(me.numpy, forward_and_backward(me, dense, x, grad))
    found_y, found_grad = forward_and_backward(me, module, cut_x(x), cut_y(grad), LAYOUTS[me.rank])
    for found, whole, cut, kind in ((found_y, y, cut_y, dtype), (found_grad, grad_x, cut_x, None)):
        scale = float(np.abs(whole).max(initial=0))
        me.assert_close(found, cut(whole), kind or x.dtype.name, precision=precision, scale=scale)


def layers(me):
    return importlib.import_module(f"unicomm_{me.framework}.nn")


def cut(me, *axes, sizes=None):
    return lambda array: functools.reduce(lambda a, axis: part(me, a, axis, sizes), axes, array)


def seed(me, number):
    (me.kit.module.manual_seed if me.framework == "torch" else me.kit.module.seed)(number)


def mlp(me, sequence_parallel, dtype="float32", frozen=(), width=12):
    """A dense MLP and its parallel copy. `frozen` numbers its parameters."""
    nn, options = layers(me), {"sequence_parallel": sequence_parallel, "group": me.group}
    up, down = linear(me, HIDDEN, width, dtype=dtype), linear(me, width, 5, dtype=dtype)
    dense = sequence(me, up, down)
    for number in frozen:
        [*dense.parameters()][number].requires_grad = False
    column = nn.ColumnParallelLinear.from_dense(up, **options)
    return dense, sequence(me, column, nn.RowParallelLinear.from_dense(down, **options))


def new_layers(me, group, **options):
    nn, fw = layers(me), me.kit.module
    options["group"] = group
    if me.device != "cpu" or "dtype" in options:
        options["device"] = me.device
    return fw.nn.Sequential(
        nn.ColumnParallelLinear(HIDDEN, 400, sequence_parallel=True, **options),
        nn.RowParallelLinear(400, HIDDEN, sequence_parallel=True, **options),
        nn.ExpertParallelMoE(HIDDEN, 4, 2, lambda: fw.nn.Linear(HIDDEN, HIDDEN), **options),
    )


def divided(me, dense, group):
    """The parallel form of a `sequence` that starts with two Linears and a MoE."""
    nn, model = layers(me), copy.deepcopy(dense)
    kinds = nn.ColumnParallelLinear, nn.RowParallelLinear, nn.ExpertParallelMoE
    for index, kind in zip((0, 2, 4), kinds, strict=True):
        model[index] = kind.from_dense(dense[index], sequence_parallel=False, group=group)
    return copy.deepcopy(model)  # a copy must keep what the frameworks' tools read


def assert_same_model(me, model, dense):
    """For models whose matrices are all weights of Linears."""
    found = layers(me).full_state_dict(model)
    for name, tensor in dense.state_dict().items():
        array = found.pop(name.replace("gate", "router"))
        array = array.T if me.framework == "paddle" else array
        np.testing.assert_allclose(array, me.numpy(tensor), atol=2e-5, err_msg=name)
    assert not found
