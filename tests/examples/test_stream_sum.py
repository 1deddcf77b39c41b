import msgspec
import pytest
from msgspec.structs import replace

from examples.stream_sum import NotExactlyOnce, StreamSum, Sum, check, make_streams
from tidings.protocol.errors import ShardFailedError
from tidings.testing import Driver

CHUNKS, SUMS = make_streams(["a", "b", "c"], length=3, seed=1)


def run(chunks, expected=SUMS):
    with Driver(StreamSum, {"output": "topic=sums"}) as driver:
        for at in range(0, len(chunks), 2):
            driver.consume(chunks[at : at + 2])
        check(expected, msgspec.convert(driver.published["topic=sums"], list[Sum]))
        return driver.query("unfinished")


def test_whole_streams_pass_and_leave_no_state():
    assert run(CHUNKS) == []
    assert SUMS[0].total == sum(sum(each.values) for each in CHUNKS if each.stream == "a")


@pytest.mark.parametrize("at", range(len(CHUNKS)))
def test_any_dropped_or_repeated_chunk_fails(at):
    # No chunk follows a stream's last, so only the checker can miss that one.
    with pytest.raises(NotExactlyOnce, match="is missing" if CHUNKS[at].last else "was due"):
        run(CHUNKS[:at] + CHUNKS[at + 1 :])
    with pytest.raises(NotExactlyOnce, match="was due"):
        run(CHUNKS[: at + 1] + CHUNKS[at:])


def test_a_changed_chunk_fails():
    with pytest.raises(NotExactlyOnce, match="running checksum"):
        run([replace(CHUNKS[0], values=CHUNKS[0].values[::-1]), *CHUNKS[1:]])


def test_a_repeated_wrong_or_unexpected_sum_fails():
    with pytest.raises(NotExactlyOnce, match="is repeated"):
        run(CHUNKS * 2)
    for expected in ([replace(SUMS[0], total=0), *SUMS[1:]], SUMS[1:]):
        with pytest.raises(NotExactlyOnce, match="is wrong"):
            run(CHUNKS, expected)


def test_the_script_passes_and_a_repeated_chunk_then_stops_its_shard(run, cluster):
    assert run("stream_sum.py", apps=["stream-sum"]) == [
        "Each of 200 streams was summed exactly once."
    ]
    written = cluster.publish("topic=stream-sum/chunks", [CHUNKS[0]] * 2, key="stream")
    with pytest.raises(ShardFailedError, match=r"chunk 0 of stream . came where chunk 1 was due"):
        cluster.app("stream-sum").wait(written)
