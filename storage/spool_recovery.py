"""Reading the spools that an earlier process left behind."""

import logging
import re
from itertools import pairwise
from typing import Final

from ..protocol.epochs import Grade
from ..protocol.errors import InvalidError
from .spool import SUFFIX, Spool
from .spool_disk import Disk, File
from .spool_records import (
    HEADER,
    NOTE_BYTES_MAX,
    SIGNATURE,
    SPOOL_VERSION,
    content_is_sound,
    decode_note,
    decode_preamble,
    head_is_sound,
    parse_header,
)
from .spool_segment import Segment, scan

log = logging.getLogger(__name__)

NAME: Final = re.compile(r"([0-9a-f]{16})-([0-9a-f]{16})" + re.escape(SUFFIX))


def recover_spools(disk: Disk) -> list[Spool]:
    """Every spool on the disk, fenced and graded."""
    epochs: dict[str, list[Segment]] = {}
    for name in disk.names():
        if match := NAME.fullmatch(name):
            epochs.setdefault(match[1], []).append(Segment(disk, name, int(match[2], 16)))
    return [spool for segments in epochs.values() if (spool := _recover(disk, segments))]


def _recover(disk: Disk, segments: list[Segment]) -> Spool | None:
    spool = None
    for segment in segments:
        file = disk.open(segment.name)
        try:
            spool = _load(disk, file, segment, spool)
        finally:
            file.close()
    if spool is None:
        return None
    spool.segments[:0] = [s for s in segments if s.damaged and s.begin < spool.oldest]
    for segment, following in pairwise(spool.segments):
        segment.damaged |= segment.end != following.begin
    if spool.grade < Grade.CLEAN or any(segment.damaged for segment in spool.segments):
        log.warning(
            "the spool of %s in %s is torn, damaged or older than the last boot (%s)",
            spool.journal,
            segments[-1].name,
            spool.grade.name,
        )
    return spool


def _load(disk: Disk, file: File, segment: Segment, spool: Spool | None) -> Spool | None:
    size = file.size()
    signature = file.read(0, len(SIGNATURE))
    if signature[:-1] == SIGNATURE[:-1] and signature[-1] > SPOOL_VERSION:
        raise InvalidError(
            f"spool file {segment.name} has format version {signature[-1]}, and this release "
            f"reads up to {SPOOL_VERSION}. Start the release that wrote it."
        )
    records = scan(file, len(SIGNATURE), size)
    header, note, _ = next(records, (None, b"", b""))
    if header is None or header.begin != segment.begin:
        return _without_preamble(disk, segment, size, spool)
    preamble = decode_preamble(note)
    spool = spool or Spool(disk, preamble.journal, preamble.epoch, preamble.tally)
    spool.fenced = True
    spool.opened |= segment.begin > spool.epoch.begin
    spool.tally, spool.end, spool.mark = preamble.tally, segment.begin, header.mark
    spool.segments.append(segment)
    segment.size = len(SIGNATURE) + HEADER.size + header.note_size

    broken = False
    for header, note, content in records:
        broken = broken or header.begin != spool.end or not content_is_sound(header, content)
        if broken:
            spool.mark = max(spool.mark, header.mark)
            continue
        decoded = decode_note(note)
        spool.opened |= bool(decoded.entries)
        segment.index(header)
        spool.account(header, decoded)

    # A crash cuts a file short. Only a power cut leaves a whole record with the wrong bytes.
    if preamble.boot == disk.boot:
        whole = not broken and _is_cut_short(file, segment.size, size)
    else:
        whole = spool.epoch.fsync
    if not whole or spool.mark > spool.end:
        spool.grade = Grade.UNUSABLE
    else:
        spool.grade = Grade.CLEAN if segment.size == size else Grade.TORN
    return spool


def _is_cut_short(file: File, position: int, size: int) -> bool:
    """Whether what follows the last whole record, if anything, is just the start of another."""
    if size - position < HEADER.size:
        return True
    header = parse_header(file.read(position, HEADER.size))
    head_size = HEADER.size + header.note_size
    if head_size > size - position:
        return header.note_size <= NOTE_BYTES_MAX
    return head_is_sound(header, memoryview(file.read(position, head_size)))


def _without_preamble(disk: Disk, segment: Segment, size: int, spool: Spool | None) -> Spool | None:
    segment.damaged = size > 0
    if spool is None and size == 0:
        disk.remove(segment.name)
    elif spool is None:
        log.error("spool file %s is damaged at its start; it is left as it is", segment.name)
    else:
        # An empty file is a roll that a crash interrupted. Any other may hide acknowledged bytes.
        spool.grade = min(spool.grade, Grade.UNUSABLE if size else Grade.TORN)
        spool.mark = max(spool.mark, segment.begin)
        spool.segments.append(segment)
    return spool
