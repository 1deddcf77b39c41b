"""One exactly-once shard, against a plain loop that decodes and counts the same messages."""

import contextlib
import itertools
import random
import secrets
import time
from collections import Counter

import msgspec

import tidings

MESSAGES = 1_000_000
WORDS = 50_000
WORDS_PER_LINE = 8
LOOP_BATCH_MESSAGES = 10_000


class Line(msgspec.Struct):
    text: str


class WordCount(tidings.Consumer[Line]):
    def consume(self, txn, lines):
        for word, n in Counter(w for line in lines for w in line.text.split()).items():
            txn.state[word] = txn.state.get(word, 0) + n

    @tidings.query
    def counts(self, state):
        return state


def make_lines(count: int) -> list[Line]:
    """Words are as unevenly common as in real text."""
    pick = random.Random(0)
    words = [pick.randbytes(pick.randint(2, 5)).hex() for _ in range(WORDS)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, WORDS + 1)))
    drawn = iter(pick.choices(words, cum_weights=weights, k=count * WORDS_PER_LINE))
    return [Line(" ".join(line)) for line in zip(*[drawn] * WORDS_PER_LINE, strict=True)]


def plain_loop(lines: list[Line]) -> tuple[float, Counter[str]]:
    """The best that plain Python does: batches, from memory, into one Counter."""
    encode, decode = msgspec.json.Encoder().encode_lines, msgspec.json.Decoder(Line).decode_lines
    size = LOOP_BATCH_MESSAGES
    batches = [encode(lines[at : at + size]) for at in range(0, len(lines), size)]
    counts: Counter[str] = Counter()
    began = time.perf_counter()
    for batch in batches:
        counts.update(word for line in decode(batch) for word in line.text.split())
    return time.perf_counter() - began, counts


def one_shard(cluster: tidings.Cluster, lines: list[Line]) -> tuple[float, dict[str, int]]:
    """Timed from the first append until the last message is committed. The appends are in the
    time, but are encoded ahead: publishing has a benchmark of its own."""
    name = f"bench-{secrets.token_hex(4)}"
    staged, source = f"{name}/staged", f"{name}/lines"
    cluster.publish(cluster.create(staged), lines)
    chunks = [chunk.content for chunk in cluster.client.read(staged)]
    cluster.flush(f"name={staged}")
    app = cluster.submit(WordCount, name=name, sources=cluster.create(source, replication=3))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(cluster.client.delete, staged, source)
        cleanup.callback(app.remove)
        app.wait()
        began = time.perf_counter()
        for chunk in chunks:
            end = cluster.client.append(source, chunk).end
        cluster.shard(f"{name}/{source}", read_through={source: end})
        return time.perf_counter() - began, app.query("", "counts")


def measure(cluster: tidings.Cluster, messages: int = MESSAGES) -> dict[str, float]:
    lines = make_lines(messages)
    plain_s, expected = plain_loop(lines)
    shard_s, counted = one_shard(cluster, lines)
    if counted != expected or expected.total() != messages * WORDS_PER_LINE:
        raise AssertionError("the shard and the plain loop counted differently")
    return {"shard_messages_per_s": messages / shard_s, "plain_messages_per_s": messages / plain_s}


if __name__ == "__main__":
    with tidings.local() as started:
        for label, rate in measure(started).items():
            print(f"{label}: {rate:,.0f}")
