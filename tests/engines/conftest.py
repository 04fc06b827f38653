"""These tests need the engines and both of our small distributions. One CI job has them."""

import importlib.util
from pathlib import Path

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("unicomm_vllm") else ["*.py"]


@pytest.fixture
def on_cpu(tmp_path):
    """The environment in which the engines' CUDA builds start without a GPU."""
    return {
        "PYTHONPATH": Path(__file__).parent,
        "SGLANG_CACHE_DIR": tmp_path,
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_PLUGINS": "unicomm",
        "VLLM_DISABLE_PYNCCL": 1,
        "VLLM_NO_USAGE_STATS": 1,
        "VLLM_HOST_IP": "127.0.0.1",
    }
