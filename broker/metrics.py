"""A broker's counts and its replicas', in Prometheus's format."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..protocol.frames import Pong


class Metrics:
    """A replica's figures come with its heartbeat, and start again when its process does."""

    def __init__(self, replicas: Callable[[], Mapping[int, Pong]]) -> None:
        self.read_bytes: Counter[str] = Counter(grpc=0, http=0)
        self._replicas = replicas

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        read = CounterMetricFamily(
            "tidings_read_bytes", "Journal bytes sent to readers.", labels=["door", "replica"]
        )
        committed = CounterMetricFamily(
            "gazette_spool_commit_bytes", "Bytes committed as a primary.", labels=["replica"]
        )
        backlog = GaugeMetricFamily(
            "tidings_backlog_bytes", "Bytes of sealed files not yet stored.", labels=["replica"]
        )
        for door, count in self.read_bytes.items():
            read.add_metric([door, ""], count)
        for slot, pong in self._replicas().items():
            read.add_metric(["link", str(slot)], pong.read_bytes)
            committed.add_metric([str(slot)], pong.commit_bytes)
            backlog.add_metric([str(slot)], pong.backlog_bytes)
        yield from (read, committed, backlog)
