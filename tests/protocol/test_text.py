"""Bytes as text."""

import pytest

from tidings.protocol.text import NotTextError, decode_blocks


def test_an_encoding_that_needs_a_mark_says_that_there_is_none():
    with pytest.raises(NotTextError, match="does not start with BOM"):
        list(decode_blocks(["ab".encode("utf-16-le")], "utf-16"))
