"""A public model's routing: `python benchmarks/moe_routing.py FILE.npz` saves it in a file.

It needs transformers, and downloads 2.7 GB.
"""

from __future__ import annotations

import argparse
import inspect
import sys
from pydoc_data.topics import topics
from typing import Any

import numpy as np

MODEL, EXPERTS, TOP_K = "ibm-granite/granite-3.1-1b-a400m-instruct", 32, 8
_TOKENS, _VERSION = 1024, 1


def routing(file: str | None) -> dict[str, Any]:
    """For each kind of text, its `[layers, tokens, K]` ids: from the file, or else the model."""
    if file is None:
        return _from_the_model()
    with np.load(file) as saved:
        if saved.get("version") != _VERSION:
            raise SystemExit(f"{file} is not from this version of moe_routing.py")
        return {text: saved[text].astype(np.int64) for text in _texts()}


def imbalance(ids: Any, experts: int, ranks: int) -> float:
    """The busiest rank's rows over the mean."""
    loads = np.bincount(ids.ravel() // (experts // ranks), minlength=ranks)
    return float(loads.max() / loads.mean())


def typical_layer(layers: Any, ranks: int) -> Any:
    """The one whose imbalance is nearest to the layers' mean."""
    each = np.array([imbalance(ids, EXPERTS, ranks) for ids in layers])
    return layers[np.abs(each - each.mean()).argmin()]


def _texts() -> dict[str, str]:
    digits = np.random.default_rng(0).integers(0, 10, 4 * _TOKENS)
    return {
        "prose": topics["execmodel"],
        "code": inspect.getsource(argparse.HelpFormatter),
        "digits": "".join(map(str, digits)),
    }


def _from_the_model() -> dict[str, Any]:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    chosen: list[Any] = []

    def note(router: Any, inputs: Any) -> None:
        (weight,) = router.parameters()
        chosen.append((inputs[0].flatten(0, -2) @ weight.T).topk(TOP_K).indices)

    for name, module in model.named_modules():
        if name.endswith(".router"):
            module.register_forward_pre_hook(note)
    found = {}
    for kind, text in _texts().items():
        with torch.inference_mode():
            model(torch.tensor([tokenizer.encode(text)[:_TOKENS]]), use_cache=False)
        found[kind] = torch.stack(chosen).numpy()
        chosen.clear()
    return found


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    compact = {text: ids.astype(np.uint8) for text, ids in routing(None).items()}
    np.savez_compressed(sys.argv[1], version=_VERSION, **compact)
