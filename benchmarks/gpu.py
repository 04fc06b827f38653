"""The GPU kernels' figures of docs/benchmarks.md: `python benchmarks/gpu.py [part ...]`.

Ranks are threads that share one GPU. Each result is verified, and a wrong one ends the run.
"""

from __future__ import annotations

import os
import sys

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import all_reduce_gpu
import decode_ops
import matmuls
import moe
import moe_overheads
import moe_peers
import norm
import overlap
import quantized
import torch

PARTS = {
    "all_reduce": all_reduce_gpu.beside_peers,
    "ragged": all_reduce_gpu.ragged,
    "gathers": all_reduce_gpu.gathers_and_scatters,
    "rmsnorm": norm.forward,
    "rmsnorm_fp8": norm.forward_fp8,
    "rmsnorm_backward": norm.backward,
    "quantized": quantized.main,
    "host": decode_ops.host_time,
    "matmul_host": matmuls.host_time,
    "moe": moe.main,
    "overlap": overlap.main,
    "moe_trtllm": moe_peers.beside_trtllm,
    "moe_deep_ep": moe_peers.beside_deep_ep,
    "moe_overheads": moe_overheads.main,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"unknown parts {sorted(unknown)}; choose from {', '.join(PARTS)}")
    print(f"{torch.cuda.get_device_name()}; times are microseconds a call")
    for part in sys.argv[1:] or PARTS:
        print(f"\n{part}", flush=True)
        PARTS[part]()
