"""DeepEP's interface for torch, on unicomm. docs/deep-ep.md says how it differs."""

import torch

from _unicomm_shared.deep_ep.config import Config

from ._buffer import Buffer
from ._elastic import ElasticBuffer, get_logical_domain_size
from ._ep_buffer import EPBuffer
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
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]
#: The release of DeepEP whose interface this follows.
__version__ = "2.1.0"

get_physical_domain_size = get_logical_domain_size
topk_idx_t = torch.int64

for _kind in (Buffer, Config, EPBuffer, EPHandle, ElasticBuffer, EventHandle, EventOverlap):
    _kind.__module__ = __name__  # what pickles name
get_logical_domain_size.__module__ = __name__
