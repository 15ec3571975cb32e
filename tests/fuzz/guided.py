"""Coverage-guided fuzzing: `python -m tests.fuzz.guided [--seconds N] [TARGET ...]`. It needs the extra `fuzz`."""

import argparse
import contextlib
import io
import os
import random
import re
import sys
import time
import traceback
from pathlib import Path

import atheris

_PACKAGES = ["kubewire", "poolapi", "coordinator", "yurthub", "nfd_agent"]
with contextlib.redirect_stderr(io.StringIO()), atheris.instrument_imports(include=_PACKAGES):  # it lists each module
    from tests.fuzz.table import TARGETS

_WORK = Path(".fuzz")
_HANG_SECONDS = 10
_MEGABYTES = 1024


def _fuzz(name, seconds, folder):
    """Never returns: libFuzzer ends the process."""
    target, corpus = TARGETS[name], folder / "corpus"
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def mutate(data, largest, seed):
        return target.mutated(data, random.Random(seed))[:largest] if seed % 2 else atheris.Mutate(data, largest)

    def check(data):
        if time.process_time() > seconds:  # libFuzzer's own limit is on the wall clock
            print(f"ran {next(runs)} inputs", file=sys.stderr, flush=True)
            os._exit(0)
        next(runs)
        try:
            target.check(data)
        except Exception:
            (folder / "failed").write_bytes(data)
            print(f"Test unit written to {folder}/failed", file=sys.stderr, flush=True)
            raise

    runs = iter(range(sys.maxsize))
    limits = [f"-timeout={_HANG_SECONDS}", f"-rss_limit_mb={_MEGABYTES}", "-max_len=8192"]
    atheris.Setup([name, str(corpus), f"-artifact_prefix={folder}/", *limits], check, custom_mutator=mutate)
    atheris.Fuzz()


def _passes(name, seconds):
    (folder := _WORK / name).mkdir(parents=True, exist_ok=True)
    if not (child := os.fork()):
        try:
            log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
            os.dup2(log, 1)
            os.dup2(log, 2)
            _fuzz(name, seconds, folder)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    failed = os.waitpid(child, 0)[1]
    said = (folder / "log").read_text(errors="replace")
    summary = re.findall(r"ran \d+ inputs|Test unit written to \S+", said) or ["it could not run"]
    print(f"{name:24} {f'FAILED, see {folder}/log. ' if failed else ''}{summary[-1]}", flush=True)
    return not failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of CPU, shared among the targets (default: 600)")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"some of: {', '.join(TARGETS)}")
    asked = parser.parse_args()
    if unknown := set(asked.targets) - TARGETS.keys():
        parser.error(f"there is no target {min(unknown)}")
    names = asked.targets or list(TARGETS)
    failed = [name for name in names if not _passes(name, asked.seconds / len(names))]
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
