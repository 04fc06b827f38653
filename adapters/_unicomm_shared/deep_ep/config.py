"""DeepEP's tuning settings and size hints. unicomm sizes its own buffers."""

from __future__ import annotations

from dataclasses import dataclass

#: A `Buffer` has no capacity to outgrow. Some callers take 0 for "no such buffer".
SIZE_HINT = 2 << 20


@dataclass(frozen=True)
class Config:
    """Only `num_sms` has an effect."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return SIZE_HINT

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0
