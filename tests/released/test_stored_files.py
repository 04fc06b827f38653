"""What a release has stored opens whole. Never rewrite the files. These are from 8213ed4:

- tuning.json: `unicomm tune -n 2`, then an entry for a GPU, added by the same code.
- mxfp8.pickle: `pickle.dumps(uc.mxfp8_quantize(VALUES))`.
- dispatched.pickle: a `Dispatched` of `VALUES` on one rank, without its handle.
- layers.RANK.pt and .pdparams: `state_dict()` of `parallel_model`, on each of two ranks.

And these from 663d920:

- tuning.json, mxfp8.pickle and dispatched.pickle: as above, with no entry for a GPU.
- fp8.pickle: `uc.fp8_quantize(VALUES)`. config.pickle: `deep_ep.Config(12, 8)`.
- example.npz: examples/moe_transformer on two ranks, with `--steps 2 --save`.
- The rest is from support/stored_layers.py. Both frameworks wrote the same full_state_dict.npz.
"""

import importlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import dense
import stored_layers
import unicomm as uc
from jobs import UNICOMM
from process_groups import initialized

pytestmark = pytest.mark.cpu_only

STORED, STORED_0_2 = (Path(__file__).parent / commit for commit in ("8213ed4", "663d920"))
VALUES = np.linspace(-300, 500, 80, dtype=np.float32).reshape(2, 40)
each_release = pytest.mark.parametrize("folder", [STORED, STORED_0_2], ids=["0.1", "0.2"])


@each_release
def test_a_pickled_mxfp8(folder):
    q = pickle.loads((folder / "mxfp8.pickle").read_bytes())
    assert type(q) is uc.MXFP8
    for found, expected in zip(q, dense.quantize(VALUES), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(uc.mxfp8_dequantize(q), dense.through_mxfp8(VALUES))


@each_release
def test_a_pickled_dispatch(folder):
    d = pickle.loads((folder / "dispatched.pickle").read_bytes())
    assert type(d) is uc.Dispatched
    np.testing.assert_array_equal(d.x, VALUES[::-1])
    assert d.tokens_per_expert.tolist() == [1, 1]


def test_a_pickled_fp8():
    q = pickle.loads((STORED_0_2 / "fp8.pickle").read_bytes())
    assert type(q) is uc.FP8
    data, scales = dense.quantize_fp8(VALUES)
    np.testing.assert_array_equal(uc.fp8_dequantize(q), dense.dequantize_fp8(data, scales))


@pytest.mark.frameworks("torch")
def test_a_pickled_config():
    import deep_ep

    assert pickle.loads((STORED_0_2 / "config.pickle").read_bytes()) == deep_ep.Config(12, 8)


@each_release
def test_a_tuning_file_is_followed(jobs, folder):
    body = """
        uc._planning.tuning.hardware = lambda device: "AMD EPYC"
        arrays = [np.ones(nbytes, np.uint8) for nbytes in json.loads(os.environ["SIZES"])]
        assert (uc.all_reduce(arrays[0]) == 2).all()
        report(uc.init().rank, [uc.explain("all_reduce", x) for x in arrays])
    """
    ranges = json.loads((folder / "tuning.json").read_text())["entries"][0]["ranges"]
    sizes = json.dumps([stored["max_bytes"] or 4 << 20 for stored in ranges])
    for texts in jobs.ranks(2, body, UNICOMM_TUNING=folder / "tuning.json", SIZES=sizes):
        for text, stored in zip(texts, ranges, strict=True):
            assert text.startswith(f"all_reduce: {stored['implementation']}\n  chosen by tuning")


def test_tuning_again_keeps_the_stored_entries(jobs):
    copy = Path(shutil.copy(STORED / "tuning.json", jobs.folder))
    before = json.loads(copy.read_text())["entries"]
    jobs.run(*UNICOMM, "tune", "-n", 1, "--device", "cpu", UNICOMM_TUNING=copy)
    after = json.loads(copy.read_text())["entries"]
    assert [entry for entry in after if entry["ranks"] != 1] == before


def parallel_model(library, nn, group):
    """Three parallel layers, each with a new draw of its parameters."""
    return library.nn.Sequential(
        nn.ColumnParallelLinear(4, 6, sequence_parallel=True, group=group),
        nn.RowParallelLinear(6, 4, sequence_parallel=True, group=group),
        nn.ExpertParallelMoE(4, 4, 2, lambda: library.nn.Linear(4, 4), group=group),
    )


def dense_model(x, shards):
    """The same model in NumPy, from both ranks' parameters with weights as `[in, out]`."""
    column = np.concatenate([shard["0.weight"] for shard in shards], 1)
    row = np.concatenate([shard["1.weight"] for shard in shards], 0)
    bias = np.concatenate([shard["0.bias"] for shard in shards])
    experts = shards[0] | shards[1]
    hidden = (x @ column + bias) @ row + shards[0]["1.bias"]
    result = np.zeros_like(hidden)
    for token, scores in enumerate(np.exp(hidden @ shards[0]["2.router.weight"])):
        chosen = np.argsort(scores)[-2:]
        for e in chosen:
            y = hidden[token] @ experts[f"2.experts.{e}.weight"] + experts[f"2.experts.{e}.bias"]
            result[token] += y * scores[e] / scores[chosen].sum()
    return result


@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.sizes(2)
@pytest.mark.one_host
def test_the_layers_state_dict(me):
    library = importlib.import_module(me.framework)
    nn = importlib.import_module(f"unicomm_{me.framework}.nn")
    suffix = {"torch": "pt", "paddle": "pdparams"}[me.framework]
    states = [library.load(str(STORED / f"layers.{rank}.{suffix}")) for rank in range(2)]
    model = parallel_model(library, nn, me.group)
    assert [*model.state_dict()] == [*states[me.rank]]
    model.load_state_dict(states[me.rank])

    shards = [{name: value.numpy() for name, value in state.items()} for state in states]
    if me.framework == "torch":
        shards = [{name: value.T for name, value in shard.items()} for shard in shards]
    parts = me.each((3, 4))
    expected = np.split(dense_model(np.concatenate(parts).astype(np.float64), shards), 2)
    me.assert_close(model(me.mine(parts)), expected[me.rank])


def assert_stored_weights(me, model):
    found = importlib.import_module(f"unicomm_{me.framework}.nn").full_state_dict(model)
    assert found.keys() == stored_layers.WEIGHTS.keys()
    for name, expected in stored_layers.WEIGHTS.items():
        np.testing.assert_array_equal(found[name], expected, name, strict=True)


@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.sizes(2)
@pytest.mark.one_host
def test_the_state_dicts_of_0_2(me):
    library = importlib.import_module(me.framework)
    nn = importlib.import_module(f"unicomm_{me.framework}.nn")
    suffix = {"torch": "pt", "paddle": "pdparams"}[me.framework]
    model, _ = stored_layers.model_and_optimizer(me.framework, me.group)
    model.load_state_dict(library.load(str(STORED_0_2 / f"layers.{me.rank}.{suffix}")))
    assert_stored_weights(me, model)
    model, _ = stored_layers.model_and_optimizer(me.framework, me.group)
    nn.load_full_state_dict(model, dict(np.load(STORED_0_2 / "full_state_dict.npz")))
    assert_stored_weights(me, model)


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(1, 4)
@pytest.mark.one_host
def test_torchs_resharding_checkpoint(me, tmp_path):
    import torch.distributed.checkpoint as dcp

    model, optimizer = stored_layers.model_and_optimizer("torch", me.group)
    with initialized(me, tmp_path):
        state = stored_layers.resharding_state("torch", model, optimizer)
        dcp.load(state, checkpoint_id=STORED_0_2 / "resharding.torch")
    assert_stored_weights(me, model)
    for name, weight in state["model"].items():
        mean = state["optimizer"]["state"][name]["exp_avg"].numpy()
        np.testing.assert_allclose(mean, stored_layers.MEAN_SHARE * weight.numpy(), rtol=1e-6)


@pytest.mark.frameworks("paddle")
@pytest.mark.sizes(1)
def test_paddles_resharding_checkpoint(me):
    import paddle.distributed as dist

    model, optimizer = stored_layers.model_and_optimizer("paddle", me.group)
    model(me.tensor(np.arange(9))).sum().backward()
    optimizer.step()  # makes its state
    state = stored_layers.resharding_state("paddle", model, optimizer)
    dist.load_state_dict(state, str(STORED_0_2 / "resharding.paddle"))
    assert_stored_weights(me, model)
    for name in stored_layers.WEIGHTS:
        mean, weight = (state[key].local_tensor.numpy() for key in (f"{name}.moment1_0", name))
        np.testing.assert_allclose(mean, stored_layers.MEAN_SHARE * weight, rtol=1e-6)


@pytest.mark.frameworks("torch")
def test_the_examples_checkpoint(jobs):
    train = Path(__file__).parents[2] / "examples" / "moe_transformer" / "train.py"
    resume = "--resume", STORED_0_2 / "example.npz", "--steps", 2
    step, loss, _ = jobs.run(*UNICOMM, "run", "-n", 2, train, *resume).out.splitlines()[1].split()
    assert (step, float(loss)) == ("2", pytest.approx(3.621566, rel=1e-5))  # as 663d920 printed
