"""Blocks of JSON lines, for bulk appends and for Spark."""

import random

import msgspec

BLOCK_BYTES = 1 << 20


def make_blocks(count):
    """JSON events that zstd shrinks to about a quarter. Blocks repeat beyond any codec's window."""
    pick, distinct = random.Random(0), []
    for _ in range(min(count, 16)):
        events = [
            {
                "id": pick.randbytes(8).hex(),
                "user": pick.randrange(10**6),
                "page": f"/products/{int(pick.paretovariate(1))}",
                "action": pick.choice(["view", "view", "view", "click", "buy"]),
                "at": 1_800_000_000_000 + pick.randrange(10**6),
            }
            for _ in range(BLOCK_BYTES // 80)
        ]
        distinct.append(msgspec.json.Encoder().encode_lines(events)[:BLOCK_BYTES])
    return [distinct[n % len(distinct)] for n in range(count)]
