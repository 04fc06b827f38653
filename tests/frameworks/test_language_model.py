"""The vocabulary's layer and loss, clipping and dense checkpoints, against one-process models."""

import copy
import itertools
from unittest import mock

import numpy as np
import pytest

import dense_modules as modules
from dense_modules import HIDDEN, layers, part

pytestmark = pytest.mark.frameworks("torch", "paddle", "mixed")
alone = pytest.mark.frameworks("torch", "paddle")
BOTH = (False, True)
VOCABULARY = 11


def embedding(me, **options):
    dense = me.kit.module.nn.Embedding(VOCABULARY, HIDDEN, **options)
    modules.load(me, dense, {"weight": me.tensor(me.random([VOCABULARY, HIDDEN]))})
    return dense.to(device=me.device)


def softmax(logits):
    odds = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


@pytest.mark.sizes(1, 2, 3)
def test_the_embedding(me):
    for split, padding, lead in itertools.product(BOTH, (None, 0, -2), ([12], [6, 4], [6, 0])):
        dense, ids = embedding(me, padding_idx=padding), me.rng.integers(0, VOCABULARY, lead)
        layer = layers(me).VocabParallelEmbedding.from_dense(
            dense, sequence_parallel=split, group=me.group
        )
        grad, axis = me.random([*lead, HIDDEN]), 0 if split else None
        found = layer(me.tensor(ids))
        (found * me.tensor(part(me, grad, axis))).sum().backward()
        counts = np.eye(VOCABULARY)[ids]
        rows = counts @ me.numpy(dense.weight)
        if padding is not None:
            counts[..., padding] = 0
            is_padding = ids == padding % VOCABULARY
            rows[is_padding], found = (
                0,
                found * me.tensor(part(me, ~is_padding, axis)[..., None] * np.float32(1)),
            )
        me.assert_close(found, part(me, rows, axis))
        expected = counts.reshape(-1, VOCABULARY).T @ grad.reshape(-1, HIDDEN)
        me.assert_close(layer.weight.grad, part(me, expected, 0), scale=10)


@alone
@pytest.mark.sizes(2)
def test_a_new_embedding(me):
    layer = layers(me).VocabParallelEmbedding(101, 40, -1, group=me.group, device=me.device)
    assert [*layer.weight.shape] == [51 - me.rank, 40]
    weight = layers(me).full_state_dict(layer)["weight"]
    assert not weight[100].any()
    assert len(np.unique(weight[:, 0])) == 101
    assert 0.9 < weight.std() < 1.1


@pytest.mark.sizes(1, 3)
def test_the_loss(me):
    loss_of = layers(me).vocab_parallel_cross_entropy
    for lead, dtype in [([], "float32"), ([3, 5], "float64"), ([9], "bfloat16"), ([0], "float32")]:
        logits, target = me.random([*lead, VOCABULARY], dtype), me.rng.integers(0, 8, lead)
        logits *= 100  # its exp overflows
        logits[..., 8:] = -np.inf  # all of the last rank's
        target.reshape(-1)[1::4] = -100
        factors, wide = me.random(lead), "float64" if dtype == "float64" else "float32"
        mine = me.tensor(part(me, logits, -1), me.layout, grad=True)
        loss = loss_of(mine, me.tensor(target), group=me.group)
        (loss * me.tensor(factors.astype(wide))).sum().backward()

        counts, chosen = target >= 0, np.eye(VOCABULARY)[np.maximum(target, 0)]
        finite = logits[..., :8].astype(np.float64)
        expected = np.logaddexp.reduce(finite, -1) - (finite * chosen[..., :8]).sum(-1)
        me.assert_close(loss, expected * counts, wide, scale=100)
        grad = (softmax(logits) - chosen) * (factors * counts)[..., None]
        me.assert_close(mine.grad, part(me, grad, -1), dtype, scale=30 if dtype == wide else 3)


def language_models(me, split, tied):
    """A dense model and its parallel copy."""
    nn, fw = layers(me), me.kit.module
    dense = fw.nn.Sequential(
        embedding(me),
        modules.linear(me, HIDDEN, 7),
        modules.linear(me, 7, HIDDEN),
        modules.moe(me, 5, 2),
        modules.linear(me, HIDDEN, VOCABULARY),
    )
    kinds = "VocabParallelEmbedding", "ColumnParallelLinear", "RowParallelLinear"
    kinds = [getattr(nn, kind) for kind in (*kinds, "ExpertParallelMoE", kinds[1])]
    options = {"sequence_parallel": split, "group": me.group}
    parallel = fw.nn.Sequential(
        *(kind.from_dense(dense[i], **options) for i, kind in enumerate(kinds))
    )
    if tied:
        parallel[4].weight = parallel[0].weight
    return dense, parallel


def dense_loss(me, dense, ids, tied):
    x = dense[:4](ids[:-1])
    logits = x @ dense[0].weight.T + dense[4].bias if tied else dense[4](x)
    return me.kit.module.nn.functional.cross_entropy(logits, ids[1:])


def descend(me, model):
    with me.kit.module.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.subtract_(parameter.grad)


@pytest.mark.sizes(1, 3)
def test_a_clipped_step_of_a_whole_model(me):
    nn = layers(me)
    for split, tied, max_norm in [(0, 0, 0.25), (0, 1, 1e9), (1, 1, 0.25)]:
        dense, parallel = language_models(me, split, tied)
        parallel = copy.deepcopy(parallel)
        ids = me.tensor(me.rng.integers(0, VOCABULARY, 13))
        expected = dense_loss(me, dense, ids, tied)
        loss = nn.vocab_parallel_cross_entropy(parallel(ids[:-1]), ids[1:], group=me.group).mean()
        me.assert_close(loss, me.numpy(expected))
        loss.backward()
        expected.backward()

        grads = {n: me.numpy(p.grad) for n, p in dense.named_parameters() if p.grad is not None}
        norm = sum(np.square(grad, dtype=np.float64).sum() for grad in grads.values()) ** 0.5
        assert norm > 0.25
        me.assert_close(nn.clip_grad_norm_(parallel, max_norm), norm, scale=10 * norm)
        descend(me, parallel)
        wanted = {}
        for name, parameter in dense.named_parameters():
            array = me.numpy(parameter) - grads.get(name, 0) * min(1, max_norm / norm)
            is_transposed = me.framework == "paddle" and name != "0.weight"
            wanted[name.replace("gate", "router")] = array.T if is_transposed else array
        wanted["4.weight"] = wanted["0.weight" if tied else "4.weight"]
        found = nn.full_state_dict(parallel)
        assert found.keys() == wanted.keys()
        for name, array in found.items():
            np.testing.assert_allclose(array, wanted[name], atol=1e-5, err_msg=name)


@alone
@pytest.mark.sizes(4)
def test_experts_that_are_themselves_divided(me):
    nn, dense, x = layers(me), modules.moe(me, 3, 2), me.tensor(me.random([6, HIDDEN]))
    with me.group.split(me.rank // 2) as tp, me.group.split(me.rank % 2) as ep:
        layer = nn.ExpertParallelMoE.from_dense(dense, sequence_parallel=False, group=ep)
        for expert in layer.experts.values():
            expert[0] = nn.ColumnParallelLinear.from_dense(expert[0], group=tp)
            expert[2] = nn.RowParallelLinear.from_dense(expert[2], group=tp)
        for model in (dense, layer):
            model(x).square().sum().backward()
        norm = sum(np.square(me.numpy(p.grad)).sum() for p in dense.parameters()) ** 0.5
        me.assert_close(nn.clip_grad_norm_(layer, 1), norm, scale=10 * norm)
        found = nn.full_state_dict(layer)
    for name, array in nn.full_state_dict(dense).items():
        np.testing.assert_array_equal(found.pop(name.replace("gate", "router")), array)
    assert not found


@pytest.mark.sizes(2)
def test_clipping_with_gradients_on_one_rank_and_with_an_overflow(me):
    nn, (_, model) = layers(me), modules.mlp(me, False)
    me.assert_close(nn.clip_grad_norm_(model, 1), 0)
    if me.rank == 0:
        nn.local(model[0].bias).sum().backward()
    me.assert_close(nn.clip_grad_norm_(model, 1), 6**0.5)
    (nn.local(model[0].bias) * [np.inf, 1][me.rank]).sum().backward()
    assert not np.isfinite(me.numpy(nn.clip_grad_norm_(model, 1)))
    assert np.isnan(me.numpy(model[0].bias.grad)).all()


@pytest.mark.sizes(3)
def test_a_full_state_loads_at_another_size_and_in_the_other_framework(me):
    nn, (dense, saved) = layers(me), language_models(me, False, False)
    ids = me.tensor(me.rng.integers(0, VOCABULARY, 6))
    state, expected = nn.full_state_dict(saved), me.numpy(dense(ids))
    assert state["1.weight"].shape == (7, HIDDEN)
    assert state["3.experts.4.0.weight"].shape == (5, HIDDEN)
    with me.group.split(me.rank // 2) as group:  # of two ranks and of one
        member = copy.copy(me)
        member._groups = {(me.size, False): group}
        for each in (state, nn.full_state_dict(dense)):  # the second has a `gate`
            _, loaded = language_models(member, False, False)
            nn.load_full_state_dict(loaded, each)
            mine = np.array_split(expected, group.size, -1)[group.rank]
            me.assert_close(loaded(ids), mine, scale=10)


@alone
@pytest.mark.sizes(2)
def test_a_full_state_keeps_dtypes_and_buffers_and_shares_no_memory(me):
    nn, model = layers(me), modules.new_layers(me, me.group, dtype="bfloat16")
    for number, expert in model[2].experts.items():
        expert.register_buffer("steps", me.tensor(np.int64(number)))
    state = nn.full_state_dict(model)
    assert state["0.weight"].dtype.name == "bfloat16"
    assert [state[f"2.experts.{number}.steps"].tolist() for number in range(4)] == [0, 1, 2, 3]
    before = copy.deepcopy(state)
    nn.load_full_state_dict(model, {name: -array for name, array in state.items()})
    for name, array in nn.full_state_dict(model).items():
        np.testing.assert_array_equal(array, -before[name], strict=True)
        np.testing.assert_array_equal(state[name], before[name])


@alone
@pytest.mark.sizes(2)
def test_bad_input(me):
    nn, fw = layers(me), me.kit.module
    _, model = modules.mlp(me, False)
    state = nn.full_state_dict(model)
    other = {name: array + 1 for name, array in state.items()}
    for error, text, changed in [
        (ValueError, "the module lacks extra", {**other, "extra": state["0.bias"]}),
        (ValueError, "the state lacks 0.bias, 2.weight", {"0.weight": other["0.weight"]}),
        (ValueError, r"2.bias must be \[5\] .*, not \[12\]", {**other, "2.bias": state["0.bias"]}),
        (TypeError, "2.bias has lost its dtype", {**other, "2.bias": np.zeros(5, "V2")}),
    ]:
        with pytest.raises(error, match=text):
            nn.load_full_state_dict(model, changed)
    np.testing.assert_array_equal(nn.full_state_dict(model)["0.weight"], state["0.weight"])
    with pytest.raises(TypeError, match="takes the module"):
        nn.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(ValueError, match="max_norm must be 0 or more, not -1"):
        nn.clip_grad_norm_(model, -1)

    kind = nn.VocabParallelEmbedding
    with pytest.raises(ValueError, match="padding_idx=4 is not among 4 rows"):
        kind(4, 2, 4, group=me.group)
    with pytest.raises(ValueError, match="dense has sparse=True"):
        kind.from_dense(fw.nn.Embedding(4, 2, sparse=True), group=me.group)
    with pytest.raises(TypeError, match=f"dense must be a {me.framework}.nn.Embedding"):
        kind.from_dense(fw.nn.Linear(4, 2), group=me.group)
    logits = me.tensor(me.random([2, 3]))
    for text, target in [(r"not \[2, 3\] and \[3\]", [0, 1, 2]), ("hold integers", [0.0, 1.0])]:
        with pytest.raises(ValueError, match=text):
            nn.vocab_parallel_cross_entropy(logits, me.tensor(target), group=me.group)


@alone
@pytest.mark.cpu_only  # a GPU's own check ends the process
@pytest.mark.sizes(2)
@pytest.mark.fails_group
@pytest.mark.parametrize("stray", [-1, 6])
def test_an_id_outside_the_vocabulary(me, stray):
    nn, ids = layers(me), me.tensor([2, stray])
    layer, logits = nn.VocabParallelEmbedding(6, 2, group=me.group), me.tensor(me.random([2, 3]))
    for call in layer, lambda ids: nn.vocab_parallel_cross_entropy(logits, ids, group=me.group):
        with pytest.raises(IndexError, match=f"holds {stray}, but the vocabulary is 0 to 5"):
            call(ids)
        as_on_a_device = mock.patch.object(layer._kit, "is_free_to_read", return_value=False)
        with as_on_a_device, pytest.raises((IndexError, RuntimeError, ValueError)):
            call(ids)


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_the_ends_compile_and_have_second_derivatives(me):
    nn, torch = layers(me), me.kit.module
    dense, ids = embedding(me), me.tensor(me.rng.integers(0, VOCABULARY, 9))
    layer = nn.VocabParallelEmbedding.from_dense(dense, group=me.group)
    head = nn.ColumnParallelLinear(HIDDEN, VOCABULARY, False, group=me.group, device=me.device)
    head.weight = layer.weight

    def parallel():
        return nn.vocab_parallel_cross_entropy(head(layer(ids[:-1])), ids[1:], group=me.group)

    expected = torch.nn.functional.cross_entropy(
        dense(ids[:-1]) @ dense.weight.T, ids[1:], reduction="none"
    )
    compiled = torch.compile(parallel, fullgraph=True, backend="aot_eager")()
    me.assert_close(compiled, me.numpy(expected), scale=30)
    for loss, weight in ((expected, dense.weight), (parallel(), layer.weight)):
        (slope,) = torch.autograd.grad(loss.square().sum(), weight, create_graph=True)
        nn.local(slope).square().sum().backward()
    whole = me.numpy(dense.weight.grad)
    me.assert_close(layer.weight.grad, part(me, whole, 0), scale=10 * np.abs(whole).max())
