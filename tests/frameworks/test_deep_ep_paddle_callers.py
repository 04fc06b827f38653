"""PaddleNLP's and PaddleFormers' own code, from their wheels, on unicomm's `deep_ep`."""

import sys

import pytest

from launching import paddle_launch

pytestmark = [pytest.mark.frameworks("paddle"), pytest.mark.cpu_only]

WHEELS = "paddlenlp==3.0.0b4", "paddleformers==1.2.0", "colorlog==6.9.0"

SCRIPT = """
    import importlib, types
    import paddle, paddle.distributed as dist
    import unicomm_paddle

    unicomm_paddle.install()
    dist.init_parallel_env()
    group, rank, rng = dist.new_group([0, 1]), dist.get_rank(), np.random.default_rng(0)
    LOCAL, TOP_K, HIDDEN = 3, 2, 128
    ALL_X = [rng.standard_normal((count, HIDDEN), "float32") for count in (9, 14)]
    ALL_PROBS = [rng.random((len(x), 2 * LOCAL), "float32") for x in ALL_X]
    MATRICES = rng.standard_normal((2 * LOCAL, HIDDEN, HIDDEN), "float32") / HIDDEN
    X, PROBS = ALL_X[rank], ALL_PROBS[rank]

    # The packages' __init__ files import dozens of libraries that these modules do not need.
    for name in ("paddleformers", "paddleformers.transformers", "paddleformers.utils"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(HERE / "site" / name.replace(".", "/"))]
    sys.path += [str(HERE / "site"), str(HERE / "site/paddlenlp/transformers")]

    def close(found, expected):
        np.testing.assert_allclose(found.astype("float32").numpy(), expected, atol=1e-4)

    def check_token_dispatcher(module):
        x, probs = (paddle.to_tensor(array, stop_gradient=False) for array in (X, PROBS))
        dispatcher = module.MoEFlexTokenDispatcher(LOCAL, TOP_K, 2 * LOCAL, group)
        rows, counts = dispatcher.token_permutation(x, probs, probs > 0)
        batches = zip(rows.split([*map(int, counts)]), MATRICES[LOCAL * rank :])
        y = paddle.concat([batch @ paddle.to_tensor(matrix) for batch, matrix in batches])
        y, _ = dispatcher.token_unpermutation(y)
        y.sum().backward()
        chosen = PROBS >= np.sort(PROBS)[:, -TOP_K, None]
        close(y, np.einsum("te,th,ehj->tj", PROBS * chosen, X, MATRICES))
        close(x.grad, np.einsum("te,ehj->th", PROBS * chosen, MATRICES))
        close(probs.grad, np.einsum("th,ehj->te", X, MATRICES) * chosen)

    def check_asynchronous_fp8_nodes(fused_a2a):
        deep_ep = fused_a2a.deep_ep
        ids = [np.argsort(probs)[:, -TOP_K:] for probs in ALL_PROBS]
        arrives = (np.concatenate(ids) // LOCAL == rank).any(1)
        visits = np.array([len({*row}) for row in ids[rank] // LOCAL])[:, None]
        weights = np.take_along_axis(PROBS, ids[rank], 1)
        whole = [np.round(4 * x).clip(-15, 15) for x in ALL_X]  # exact in E4M3

        def pair():
            data = paddle.to_tensor(whole[rank]).astype("float8_e4m3fn")
            return data, paddle.to_tensor(X[:, :1])

        def overlapped(call, *args):
            before = deep_ep.get_event_from_calc_stream(group.id)
            options = {"async_finish": True, "allocate_on_comm_stream": True}
            result = call(*args, previous_event=before, **options)
            deep_ep.get_event_from_comm_stream(group.id).calc_stream_wait(group.id)
            return result

        def assert_arrived(data, scales):
            assert data.dtype == paddle.float8_e4m3fn
            close(data, np.concatenate(whole)[arrives])
            close(scales, np.concatenate(ALL_X)[arrives, :1])

        dispatch, combine = fused_a2a.DispatchNode(), fused_a2a.CombineNode()
        routing = paddle.to_tensor(ids[rank]), paddle.to_tensor(weights), 2 * LOCAL, group
        arrived, row_weights, states = overlapped(dispatch.forward, pair(), *routing)
        assert_arrived(*arrived)
        y = arrived[0].astype("bfloat16")
        close(overlapped(combine.forward, y, group, states["handle"]), whole[rank] * visits)
        assert_arrived(*overlapped(combine.backward, pair()))
        grad_x, _, grad_weights = overlapped(dispatch.backward, y, row_weights)
        close(grad_x, whole[rank] * visits)
        close(grad_weights, weights)

    check_token_dispatcher(importlib.import_module("token_dispatcher"))  # PaddleNLP's
    check_token_dispatcher(importlib.import_module("paddleformers.transformers.token_dispatcher"))
    check_asynchronous_fp8_nodes(sys.modules["paddleformers.transformers.fused_a2a"])
    report(rank, sys.modules["fused_a2a"].deep_ep.Buffer.__module__)
"""


def test_token_dispatchers_and_asynchronous_fp8_nodes(jobs):
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", "site"
    jobs.run(sys.executable, *install, *WHEELS)
    jobs.run(*paddle_launch(2), jobs.script(SCRIPT))
    assert jobs.read(0) == jobs.read(1) == "unicomm_paddle._deep_ep_module"
