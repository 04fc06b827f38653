"""The layout of a rank's arena. kernels/cuda/peers.cuh describes the parts."""

from __future__ import annotations

MAX_RANKS = 8
MAX_BLOCKS = 64
#: The most for a kernel that moves many bytes, and so holds its SMs for long.
MAX_BULK_BLOCKS = 32
THREADS = 512
VECTOR_BYTES = 16
LINE_BYTES = 128
#: The slots of one rank that a MoE block serves in a round.
ROUND_SLOTS = 64
MAX_EXPERTS = 1024

TEAM_COUNTS_AT = 0
INBOX_COUNTS_AT = 4 << 10
FLAGS_AT = 16 << 10
SELF_TEST_AT = 32 << 10
WAITING_AT = 48 << 10
INBOX_AT = 64 << 10
INBOX_TOTAL = 16 << 20
STAGE_AT = INBOX_AT + INBOX_TOTAL
STAGE_TOTAL = 32 << 20
NOTES_AT = STAGE_AT + STAGE_TOTAL
#: For one block in one round: a note from each rank's slots, and a count from each for each expert.
NOTE_BYTES = MAX_RANKS * ROUND_SLOTS * VECTOR_BYTES + MAX_EXPERTS * 8
NOTES_TOTAL = 2 * MAX_BLOCKS * NOTE_BYTES
#: Each entry is a Places of all_reduce.cu.
GRAPH_TABLE_AT = NOTES_AT + NOTES_TOTAL
GRAPH_ENTRIES, GRAPH_ENTRY_BYTES = 1 << 14, 2 * MAX_RANKS * 8
ARENA_BYTES = GRAPH_TABLE_AT + GRAPH_ENTRIES * GRAPH_ENTRY_BYTES


def ceil_div(total: int, unit: int) -> int:
    return -(-total // unit)


def round_up(total: int, unit: int) -> int:
    return ceil_div(total, unit) * unit


def inbox_bytes(ranks: int) -> int:
    """Room for one sender in one launch."""
    return INBOX_TOTAL // 2 >> max(ranks - 1, 1).bit_length()


def inbox_cells(ranks: int, blocks: int) -> int:
    """Vectors that each thread can send in one launch."""
    return inbox_bytes(ranks) // (blocks * THREADS * VECTOR_BYTES)


def stage_bytes(blocks: int) -> int:
    """Room for one block in one round."""
    return STAGE_TOTAL // 2 // blocks


def macros(ranks: int, blocks: int) -> dict[str, object]:
    return {
        "THREADS": THREADS,
        "RANKS": ranks,
        "BLOCKS": blocks,
        "BULK_BLOCKS": min(blocks, MAX_BULK_BLOCKS),
        "TEAM_COUNTS_AT": TEAM_COUNTS_AT,
        "INBOX_COUNTS_AT": INBOX_COUNTS_AT,
        "FLAGS_AT": FLAGS_AT,
        "WAITING_AT": WAITING_AT,
        "INBOX_AT": INBOX_AT,
        "INBOX_BYTES": inbox_bytes(ranks),
        "NOTES_AT": NOTES_AT,
        "NOTE_BYTES": NOTE_BYTES,
        "STAGE_AT": STAGE_AT,
        "STAGE_BYTES": stage_bytes(blocks),
    }
