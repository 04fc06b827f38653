"""The layout of a rank's arena. The headers in kernels/cuda describe the parts."""

from __future__ import annotations

MAX_RANKS = 8
MAX_BLOCKS = 64
#: The most for a kernel that moves many bytes, and so holds its SMs for long.
MAX_BULK_BLOCKS = 32
THREADS = 512
VECTOR_BYTES = 16
LINE_BYTES = 128
#: Kernels that read peers' tensors in one pass count their vectors in 31 bits.
MOST_PLAIN_BYTES = 16 << 30
MAX_EXPERTS = 1024
#: The slots of one rank for which a MoE block has notes at a time.
NOTE_SLOTS = 1024
GREETING_COLUMNS = 32 + MAX_EXPERTS
ROW_INBOX_BYTES = 4 << 20
#: What fills an empty row inbox. Any value works, and one that rows rarely hold is fastest.
ROW_INBOX_EMPTY = 0xFFD3_9E5B
#: How many allocations a rank can lend to its peers in a group's life.
LOANS, LOAN_BYTES = 4096, MAX_RANKS * 8
#: Apart from the arena: for a fused matmul's rows, made when the first needs it.
OVERLAP_BYTES = 128 << 20

TEAM_COUNTS_AT = 0
WAITED_AT = 2 << 10
INBOX_COUNTS_AT = 4 << 10
FLAGS_AT = 16 << 10
SELF_TEST_AT = 32 << 10
MOE_COUNTS_AT = 48 << 10
MOE_BLAME_AT = MOE_COUNTS_AT + 4 * MAX_BULK_BLOCKS
FLOW_FLAGS_AT = 52 << 10
INBOX_AT = 64 << 10
INBOX_TOTAL = 16 << 20
STAGE_AT = INBOX_AT + INBOX_TOTAL
STAGE_TOTAL = 32 << 20
ROW_INBOX_AT = STAGE_AT + STAGE_TOTAL
ROW_INBOX_MARKS_AT = ROW_INBOX_AT + 2 * ROW_INBOX_BYTES
GREETINGS_AT = ROW_INBOX_MARKS_AT + 2 * ROW_INBOX_BYTES // 8
NOTES_AT = GREETINGS_AT + 2 * MAX_RANKS * GREETING_COLUMNS * 8
LOANS_AT = NOTES_AT + MAX_BULK_BLOCKS * MAX_RANKS * NOTE_SLOTS * 12
#: Each entry is a Places of peers.cuh.
GRAPH_TABLE_AT = LOANS_AT + LOANS * LOAN_BYTES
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
        "WAITED_AT": WAITED_AT,
        "INBOX_COUNTS_AT": INBOX_COUNTS_AT,
        "FLAGS_AT": FLAGS_AT,
        "INBOX_AT": INBOX_AT,
        "INBOX_BYTES": inbox_bytes(ranks),
        "STAGE_AT": STAGE_AT,
        "STAGE_BYTES": stage_bytes(blocks),
    }
