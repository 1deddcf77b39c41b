import pytest

from examples.ngrams import Document, Split, Tally, check, make_documents
from tidings.testing import Driver


def count(documents, n=2):
    with Driver(Split, {"output": "topic=grams", "n": n}) as split, Driver(Tally) as tally:
        for at in range(0, len(documents), 7):
            split.consume(documents[at : at + 7])
        tally.consume(split.published["topic=grams"])
        return tally.query("counts")


def test_two_stages_count_grams_within_each_document():
    documents = [Document("To be or not\tto be"), Document("be"), Document("")]
    assert count(documents) == {"to be": 2, "be or": 1, "or not": 1, "not to": 1}
    assert count(documents, n=6) == {"to be or not to be": 1}


def test_the_checker_accepts_only_exact_counts():
    documents = make_documents(50, seed=1)
    counts = count(documents)
    check(documents, {"a": counts, "b": {}})
    for wrong in (documents[1:], documents + documents[:1]):
        with pytest.raises(AssertionError, match="was counted"):
            check(documents, {"a": count(wrong)})
    with pytest.raises(AssertionError, match="'no such' was counted 1 times, not 0"):
        check(documents, {"a": counts, "b": {"no such": 1}})
    with pytest.raises(AssertionError, match="on two shards"):
        check(documents, {"a": counts, "b": counts})


def test_the_script_reads_its_writes_through_both_stages(run, cluster):
    printed = run("ngrams.py", apps=["ngram-split", "ngram-tally"])
    texts = [each.text for each in cluster.read("topic=ngrams/documents", Document)]
    assert len(texts) == 1000
    assert printed == [f"to be: {sum(x.count('to be') for x in texts)}", "Every count is exact."]
    assert all(cluster.app("ngram-tally").query_all("counts").values())
