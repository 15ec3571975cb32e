"""`yurthub logs`. It needs neither the hub, nor kubelet, nor the runtime."""

from __future__ import annotations

import collections
import itertools
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kubewire.errors import ConfigError, describe
from kubewire.runtime import flags
from kubewire.runtime.program import printable
from yurthub.cli.node import arguments, logfiles
from yurthub.cli.node.manifests import Manifest

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


def run(given: Sequence[str]) -> int:
    parser = flags.Parser(prog="yurthub logs", description="Prints the log of a container on this node.")
    arguments.add_pod(parser, "which one (default: as kubectl chooses)")
    parser.flag("-f --follow", flags.boolean, "BOOL", "go on printing, also after a restart", default="false")
    parser.flag("-p --previous", flags.boolean, "BOOL", "the run before the latest", default="false")
    parser.flag("--tail", flags.integer(0, 10**9), "N", "only the last lines")
    parser.flag("--timestamps", flags.boolean, "BOOL", "with the time of each line", default="false")
    parser.flag("--pod-logs-dir", flags.path, "DIR", "kubelet's podLogsDir", default="/var/log/pods")
    parsed, cache = arguments.parse(parser, given, "-f", "--follow", "-p", "--previous", "--timestamps")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as other programs that are piped to `head`
    manifests, _ = arguments.manifests_in(cache)
    try:
        folders = _folders(parsed.pod_logs_dir, manifests)
        key = arguments.chosen_pod(parsed, [*folders, *manifests])
        if key not in folders:
            raise ConfigError(f"no container of {'/'.join(key)} has run yet")
        files = logfiles.attempts(folders[key] / _container(parsed.container, folders[key], manifests.get(key)))
        if len(files) < 1 + parsed.previous:
            raise ConfigError("there is no log of an earlier run of that container")
        file = files[-1 - parsed.previous]
        records = itertools.chain(
            logfiles.rotated(file), logfiles.records(file, follow=parsed.follow and not parsed.previous)
        )
        found = logfiles.lines(records, timestamps=parsed.timestamps)
        written = itertools.takewhile(lambda line: line is not None, found)
        _write(written if parsed.tail is None else collections.deque(written, parsed.tail), at_once=False)
        try:
            _write(found, at_once=True)
        except FileNotFoundError:
            print("yurthub: the pod has gone", file=sys.stderr)
    except OSError as error:
        raise ConfigError(f"{error.filename or 'the output'}: {describe(error)}") from None
    return 0


def _folders(root: Path, manifests: Mapping[arguments.PodKey, Manifest]) -> dict[arguments.PodKey, Path]:
    """Returns each pod's log folder, which is named NAMESPACE_POD_UID.

    The folder of a deleted pod of the same name can still be there, so the cached pod's UID is preferred.
    """
    uids = {each.metadata["uid"] for each in manifests.values()}
    named = [(each.name.split("_"), each) for each in root.iterdir() if each.name.count("_") == 2]
    named.sort(key=lambda each: (each[0][2] in uids, each[1].stat().st_mtime))
    return {(namespace, name): folder for (namespace, name, _), folder in named}


def _container(asked: str | None, folder: Path, manifest: Manifest | None) -> str:
    known = sorted(each.name for each in folder.iterdir() if logfiles.attempts(each))
    if not asked and manifest:
        usual = [(manifest.metadata.get("annotations") or {}).get(_DEFAULT_CONTAINER)]
        usual += [each["name"] for each in (*manifest.spec.get("containers", ()), *reversed(manifest.containers))]
        asked = next((each for each in usual if each in known), None)
        if asked and len(known) > 1:
            print(f"yurthub: showing {asked}, of {', '.join(known)}", file=sys.stderr)
    if not asked and len(known) != 1:
        raise ConfigError(f"choose a container with -c: {', '.join(known)}" if known else "no container has run yet")
    arguments.check_container(asked := asked or known[0], known)
    return asked


def _write(lines: Iterable[bytes | None], *, at_once: bool) -> None:
    """Prints the lines.

    For a terminal it makes them printable, since a pod wrote them and root's terminal obeys them.
    """
    to_terminal, output = sys.stdout.isatty(), sys.stdout.buffer
    for line in filter(None, lines):
        if to_terminal:
            parts = line.decode(errors="replace").rstrip("\r\n").split("\t")
            output.write("\t".join(map(printable, parts)).encode() + b"\n")
        else:
            output.write(line)
        if at_once:
            output.flush()
    output.flush()
