"""Journals written straight into a store, with no broker."""

from tidings.pipeline.sources import Part, Source
from tidings.protocol.specs import Codec, JournalSpec
from tidings.storage.bucket import write_fragment


def stored(directory, pieces, name="some/journal", begin=0, codec=Codec.ZSTANDARD):
    """A source with one fragment for each piece."""
    parts = []
    for piece in pieces:
        end = begin + len(piece)
        fragment = write_fragment(directory.as_uri() + "/", name, begin, end, [piece], codec, "")
        parts.append(Part(begin, end, fragment))
        begin = end
    return Source(JournalSpec(name=name), tuple(parts))
