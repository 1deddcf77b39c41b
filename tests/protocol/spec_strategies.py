"""Hypothesis strategies for valid names, labels, selectors and specs."""

from hypothesis import strategies as st

from tidings.protocol.labels import Selector, Term, make_labels
from tidings.protocol.specs import Codec, Flags, FragmentSpec, JournalSpec

# Few names and values, so that selectors and labels meet. Some are words of YAML or of selectors.
label_names = st.sampled_from(["app", "in", "not", "région", "a.b/c", "null"])
label_values = st.sampled_from(["a", "ab", "b", "no", "007", "1.10", "=x", "%2F", "null", "é", "-"])


def _by_name(values):
    return st.dictionaries(label_names, st.lists(values, min_size=1, max_size=3) | st.just([""]))


labels = _by_name(label_values).map(make_labels)


@st.composite
def _terms(draw):
    chosen = draw(_by_name(label_values))
    return [Term(name, value, draw(st.booleans())) for name in chosen for value in chosen[name]]


selectors = st.builds(Selector.of, _terms(), _terms())
names = st.lists(st.sampled_from(["true", "logs", "logs-b", "1234", "été"]), min_size=1, max_size=4)
names = names.map("/".join)
_seconds = st.sampled_from([1, 1.5, 59.999, 60, 300, 86_400])

specs = st.builds(
    JournalSpec,
    name=names,
    replication=st.integers(1, 3),
    labels=labels,
    fragment=st.builds(
        FragmentSpec,
        length=st.sampled_from([1024, 64 << 20, 1 << 34]),
        compression_codec=st.sampled_from(Codec),
        stores=st.sampled_from([(), ("s3://a/",), ("s3://b/x/?region=r", "file:///old/")]),
        refresh_interval=_seconds,
        retention=st.just(0) | _seconds,
        flush_interval=st.just(0) | _seconds,
        path_postfix_template=st.sampled_from(
            ["", "date=%Y-%m-%d", 'h={{ .Spool.FirstAppendTime.Format "15" }}']
        ),
    ),
    flags=st.sampled_from(Flags),
    max_append_rate=st.sampled_from([0, 1 << 40]),
    fsync=st.none() | st.booleans(),
    dedicated=st.booleans(),
    placement=st.sampled_from(["", "zone in (a, b)", "!region"]),
)
