"""What a release has stored opens whole. The files were written by 8213ed4; never rewrite them.

- tuning.json: `unicomm tune -n 2`, then an entry for a GPU, added by the same code.
- mxfp8.pickle: `pickle.dumps(uc.mxfp8_quantize(VALUES))`.
- dispatched.pickle: a `Dispatched` of `VALUES` on one rank, without its handle.
- layers.RANK.pt and .pdparams: `state_dict()` of `parallel_model`, on each of two ranks.
"""

import importlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import dense
import unicomm as uc
from jobs import UNICOMM

pytestmark = pytest.mark.cpu_only

STORED = Path(__file__).parent / "8213ed4"
VALUES = np.linspace(-300, 500, 80, dtype=np.float32).reshape(2, 40)


def test_a_pickled_mxfp8():
    q = pickle.loads((STORED / "mxfp8.pickle").read_bytes())
    assert type(q) is uc.MXFP8
    for found, expected in zip(q, dense.quantize(VALUES), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(uc.mxfp8_dequantize(q), dense.through_mxfp8(VALUES))


def test_a_pickled_dispatch():
    d = pickle.loads((STORED / "dispatched.pickle").read_bytes())
    assert type(d) is uc.Dispatched
    np.testing.assert_array_equal(d.x, VALUES[::-1])
    assert d.tokens_per_expert.tolist() == [1, 1]


def test_new_pickles_name_the_same_classes():
    assert uc.MXFP8.__module__ == "unicomm._ops.mxfp8"
    assert uc.Dispatched.__module__ == "unicomm._ops.moe"


def test_a_tuning_file_is_followed(jobs):
    body = """
        uc._planning.tuning.hardware = lambda device: "AMD EPYC"
        arrays = [np.ones(nbytes, np.uint8) for nbytes in json.loads(os.environ["SIZES"])]
        assert (uc.all_reduce(arrays[0]) == 2).all()
        report(uc.init().rank, [uc.explain("all_reduce", x) for x in arrays])
    """
    ranges = json.loads((STORED / "tuning.json").read_text())["entries"][0]["ranges"]
    sizes = json.dumps([stored["max_bytes"] or 4 << 20 for stored in ranges])
    for texts in jobs.ranks(2, body, UNICOMM_TUNING=STORED / "tuning.json", SIZES=sizes):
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
