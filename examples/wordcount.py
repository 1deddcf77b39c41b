# wordcount.py
from collections import Counter
import msgspec, ray, tidings

class Line(msgspec.Struct):
    text: str

class WordCount(tidings.Consumer[Line]):
    def consume(self, txn, lines):      # A batch. It may run again after a failure; effects through txn happen once.
        for word, n in Counter(w for line in lines for w in line.text.split()).items():
            txn.state[word] = txn.state.get(word, 0) + n

    @tidings.query
    def count(self, state, word: str):  # Sees committed state only.
        return state.get(word, 0)

if __name__ == "__main__":
    with tidings.local() as cluster:    # Or tidings.connect(). local(dir=...) keeps its data; this does not.
        cluster.create("lines/part-000", labels={"app": "lines"})
        cluster.submit(WordCount, name="words", sources="app=lines", hot_standbys=1)
        written = cluster.publish("app=lines", [Line("to be or not to be")])
        shard = cluster.shard("words/lines/part-000", read_through=written)     # A Ray actor handle.
        assert ray.get(shard.count.remote("be")) == 2
