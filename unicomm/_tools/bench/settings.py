"""What the command asks its ranks to measure."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
MATMULS = ("all_gather_matmul", "matmul_reduce_scatter")
MODEL_OPS = ("moe", *MATMULS)
OPS = (*COLLECTIVES, *MODEL_OPS)
FRAMEWORKS = ("torch", "paddle", "numpy")
DTYPES = ("float32", "float64", "float16", "bfloat16")


@dataclass
class Settings:
    ops: list[str]
    sizes: list[int]
    tokens: list[int]
    shapes: list[list[int]]
    dtype: str
    batches: int
    #: Whose tensors and Gloo. By default torch's, or without it NumPy's.
    framework: str | None = None
    #: Why the ranks were not started by mpiexec.
    no_mpi: str | None = None

    def save(self, folder: Path) -> None:
        (folder / "settings.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> Settings:
        return cls(**json.loads((folder / "settings.json").read_text()))
