"""DeepEP's interface for torch, on unicomm. docs/deep-ep.md says how it differs."""

import torch

from _unicomm_shared.deep_ep.config import Config

from ._buffer import Buffer
from ._elastic import ElasticBuffer
from ._handle import EPHandle
from .utils import EventHandle, EventOverlap

__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "topk_idx_t",
]
#: The release of DeepEP whose interface this follows.
__version__ = "2.1.0"

EPBuffer = ElasticBuffer
topk_idx_t = torch.int64
