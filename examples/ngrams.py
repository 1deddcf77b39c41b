"""Count n-grams in two stages, with a shuffle between them.

    tidings up
    python examples/ngrams.py

Documents arrive on any partition. `Split` sends each n-gram to the one partition that its key
maps to, so the `Tally` shard there holds its whole count.
"""

import random
from collections import Counter

import msgspec

import tidings


class Document(msgspec.Struct):
    text: str


class Gram(msgspec.Struct):
    gram: str
    count: int


def ngrams(text, n):
    words = text.lower().split()
    return [" ".join(words[at : at + n]) for at in range(len(words) - n + 1)]


class Split(tidings.Consumer[Document]):
    def __init__(self, output, n=2):
        self.output, self.n = output, n

    def consume(self, txn, documents):
        # Adding up each batch first keeps the shuffle small.
        counts = Counter(gram for each in documents for gram in ngrams(each.text, self.n))
        txn.publish(self.output, [Gram(*item) for item in counts.items()], key="gram")


class Tally(tidings.Consumer[Gram]):
    def consume(self, txn, grams):
        for each in grams:
            txn.state[each.gram] = txn.state.get(each.gram, 0) + each.count

    @tidings.query
    def count(self, state, gram: str):
        return state.get(gram, 0)

    @tidings.query
    def counts(self, state, prefix=""):
        return dict(state.scan(prefix=prefix))


def make_documents(count, seed=None):
    """Random lines of a few words."""
    pick, words = random.Random(seed), ["to", "be", "or", "not", "that", "is", "the", "question"]
    return [Document(" ".join(pick.choices(words, k=pick.randint(1, 12)))) for _ in range(count)]


def check(documents, answers, n=2):
    """Raise unless `answers`, which is each shard's `counts` by its id, is exact."""
    expected = Counter(gram for each in documents for gram in ngrams(each.text, n))
    found = {}
    for counts in answers.values():
        if shared := found.keys() & counts.keys():
            raise AssertionError(f"{min(shared)!r} is counted on two shards")
        found |= counts
    for gram in sorted(expected.keys() | found.keys()):
        if (count := found.get(gram, 0)) != expected[gram]:
            raise AssertionError(f"{gram!r} was counted {count} times, not {expected[gram]}")


def main(cluster):
    documents = cluster.create("ngrams/documents", partitions=1)
    grams = cluster.create("ngrams/grams", partitions=2)
    split = cluster.submit(Split, name="ngram-split", sources=documents, params={"output": grams})
    tally = cluster.submit(Tally, name="ngram-tally", sources=grams)

    written = cluster.publish(documents, make_documents(1000))
    shuffled = split.wait(written)  # The offsets of what the first stage made of those writes.
    print("to be:", tally.query("to be", "count", "to be", read_through=shuffled))

    check(cluster.read(documents, Document), tally.query_all("counts", read_through=shuffled))
    print("Every count is exact.")


if __name__ == "__main__":
    with tidings.connect() as cluster:
        main(cluster)
