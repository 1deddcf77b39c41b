"""Fuzzes each parser with atheris, in a process of its own. A failing input is kept as a file."""

import argparse
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES = ("link", "framings", "selectors", "fragments", "spools", "specs", "schemas")
INPUT_BYTES_MAX = 4096
INPUT_WAIT_S = 20


def fuzz(name, options):
    """Never returns: libFuzzer ends the process."""
    import atheris

    with atheris.instrument_imports(include=["tidings"]):
        from tests.fuzz.targets import TARGETS
    assert tuple(TARGETS) == NAMES, "NAMES is out of date"
    logging.disable()
    corpus = options.folder / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[name].seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [
        f"-max_total_time={options.seconds}",
        f"-max_len={INPUT_BYTES_MAX}",
        f"-timeout={INPUT_WAIT_S}",
        f"-artifact_prefix={options.folder}/{name}-",
    ]
    atheris.Setup([sys.argv[0], *flags, str(options.replay or corpus)], TARGETS[name].check)
    atheris.Fuzz()


def passes(name, options):
    log = options.folder / f"{name}.log"
    command = [sys.executable, "-m", "tests.fuzz", "--inside", f"--target={name}"]
    command += [f"--seconds={options.seconds}", f"--folder={options.folder}"]
    with log.open("w") as output:
        status = subprocess.run(command, stdout=output, stderr=output).returncode
    lines = log.read_text(errors="replace").splitlines()
    if status:
        print(f"{name}: FAILED. The end of {log}:", *lines[-30:], sep="\n", flush=True)
    else:
        print(f"{name}: {lines[-1]}", flush=True)
    return not status


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--target", action="append", choices=NAMES, help="default: each in turn")
    parser.add_argument("--seconds", type=int, default=180, help="for each target (default: 180)")
    parser.add_argument("--folder", type=Path, help="for corpus and failures (default: a new one)")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one input of one --target")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be 1 or more")
    if options.replay and len(options.target or ()) != 1:
        parser.error("--replay needs one --target")
    options.folder = options.folder or Path(tempfile.mkdtemp(prefix="tidings-fuzz-"))
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.inside or options.replay:
        fuzz(options.target[0], options)
    outcomes = [passes(name, options) for name in options.target or NAMES]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
