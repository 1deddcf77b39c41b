"""Log files of bounded size, one for each long-running process."""

import logging
import logging.handlers
from pathlib import Path
from typing import Final
from urllib.parse import quote

LOG_BYTES_MAX: Final = 16 << 20
LOG_BACKUPS: Final = 2
TAIL_BYTES: Final = 1500


def log_path(folder: str | Path, name: str) -> Path:
    return Path(folder, quote(name, safe="")[:200] + ".log")


def start_logging(folder: str | Path, name: str) -> None:
    """Send this process's log to the file for `name` in `folder`, or to stderr if that is empty.

    A name must belong to one process at a time, since each rotates its own file.
    """
    handler: logging.Handler
    if folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        handler = logging.handlers.RotatingFileHandler(
            log_path(folder, name),
            maxBytes=LOG_BYTES_MAX,
            backupCount=LOG_BACKUPS,
            encoding="utf-8",
            errors="backslashreplace",
        )
    else:
        handler = logging.StreamHandler()
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(process)d %(name)s: %(message)s",
        handlers=[handler],
        force=True,
    )
    logging.getLogger("tidings").setLevel(logging.INFO)


def last_words(path: Path) -> str:
    """The end of the log of a process that failed, and where to find the rest."""
    try:
        with path.open("rb") as file:
            cut = file.seek(max(0, path.stat().st_size - TAIL_BYTES))
            lines = file.read().decode(errors="replace").strip().splitlines()
    except OSError:
        cut, lines = 0, []
    whole = lines[1:] if cut and len(lines) > 1 else lines
    return "\n    ".join([f"Its log, {path}, ends:", *whole[-3:]]) if whole else f"See {path}."
