"""vLLM's and TensorRT-LLM's all-reduce kernels, built from the flashinfer-python package."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_SOURCE = Path(__file__).with_name("peer_kernels.cu")
_OPTIONS = "-O3 -std=c++17 -w -shared -Xcompiler -fPIC --expt-relaxed-constexpr"
_NEGATIVE_ZERO = -(2**31)

#: Runs an all-reduce for a rank, and returns the result.
Call = Callable[[int], Any]


class Unavailable(Exception):
    pass


def build(size: int, blocks: int, architecture: str) -> tuple[Path, str]:
    """The library, from the user's cache if it is there, and flashinfer's version."""
    try:
        package = metadata.distribution("flashinfer-python")
    except metadata.PackageNotFoundError:
        raise Unavailable("run `pip install --no-deps flashinfer-python==0.7.8`") from None
    options = [*_OPTIONS.split(), f"-arch={architecture}", f"-DRANKS={size}", f"-DBLOCKS={blocks}"]
    digest = hashlib.sha256(repr((options, package.version, _SOURCE.read_bytes())).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "unicomm")
    library = cache / f"peers-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        if shutil.which("nvcc") is None:
            raise Unavailable("nvcc is not on PATH")
        cache.mkdir(parents=True, exist_ok=True)
        include = str(package.locate_file("flashinfer/data/include"))
        if subprocess.call(["nvcc", *options, "-I", include, _SOURCE, "-o", library]):
            raise Unavailable(f"nvcc could not build those of flashinfer {package.version}")
    return library, package.version


class PeerLibraries:
    def __init__(self, size: int, blocks: int) -> None:
        major, minor = torch.cuda.get_device_capability()
        library, self.version = build(size, blocks, f"sm_{major}{minor}")
        self._library, self._size = ctypes.CDLL(str(library)), size

    def vllm(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Call:
        """Reads the inputs where they lie, as vLLM does with a graph's tensors."""
        size, x = self._size, inputs[0]
        two_shot = size > 2 and x.nbytes >= (512 if size <= 4 else 256) << 10  # vLLM's own rule
        scratch = [_words(x.nbytes + (1 << 20)) for _ in range(size)]
        signals = (ctypes.c_void_p * size)(*(tensor.data_ptr() for tensor in scratch))
        table = _table(inputs)

        def call(rank: int, keep: Any = scratch) -> Any:
            self._launch("vllm", table, signals, outputs[rank], rank, x.numel(), two_shot)
            return outputs[rank]

        return call

    def trtllm(
        self, inputs: Sequence[Any], outputs: Sequence[Any], norm: Sequence[Any] = ()
    ) -> list[Call]:
        """Each form that can win at the size: one-shot or two-shot, by `overlap` in the source.

        `norm` holds each rank's residual, weight and new residual, for the fused RMSNorm, and then
        its scales if the output is FP8. A function runs a form for a rank and returns the output.
        """
        nbytes = inputs[0].nbytes
        forms = [(False, 2)] * (nbytes <= 64 << 10)
        forms += [(False, 0), (False, 1)] * (nbytes <= 1 << 20)
        forms += [(True, 0), (True, 1)] * (nbytes >= 256 << 10)
        return [self._trtllm(inputs, outputs, norm, *form) for form in forms]

    def _trtllm(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        norm: Sequence[Any],
        two_shot: bool,
        overlap: int,
    ) -> Call:
        size, x = self._size, inputs[0]
        width = x.shape[-1] if x.ndim > 1 else min(x.numel(), 4096)
        lamport_bytes = 16 if two_shot else size * x.nbytes
        shared = [
            *(_words(2 * x.nbytes) for _ in range(size)),
            *(_words(1 << 16) for _ in range(size)),
            *(_words(3 * lamport_bytes).fill_(_NEGATIVE_ZERO) for _ in range(size)),
        ]
        states = torch.tensor([[0, 0, 0, lamport_bytes] + [0] * 60] * size, device="cuda").int()
        tables = [_table([*shared, state]) for state in states]

        def call(rank: int, keep: Any = (shared, states)) -> Any:
            tensors = tables[rank], inputs[rank], outputs[rank]
            extra = (ctypes.c_void_p * 4)(*(t.data_ptr() for t in norm[rank])) if norm else None
            self._launch("trtllm", *tensors, rank, x.numel(), width, two_shot, overlap, extra)
            return outputs[rank]

        return call

    def _launch(self, peer: str, *args: Any) -> None:
        raw = [ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else a for a in args]
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if error := getattr(self._library, f"{peer}_all_reduce")(*raw, stream):
            raise RuntimeError(f"{peer} failed with CUDA error {error}")


def _words(nbytes: int) -> Any:
    return torch.zeros(nbytes // 4, dtype=torch.int32, device="cuda")


def _table(tensors: Sequence[Any]) -> Any:
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device="cuda")
