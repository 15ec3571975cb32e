"""Prints what a dry run would change."""

from __future__ import annotations

from yurthub.cli.install import configuration, files, layout
from yurthub.cli.install.transaction import say


def show(changes: files.Files) -> None:
    """Prints each change. Files that depend on this node are shown with their content, but never with secrets."""
    for path, file in changes.items():
        if file is None:
            say(f"Would remove {path}")
        elif file.link:
            say(f"Would link {path} to {file.link}")
        else:
            say(f"Would {'replace' if files.read(path) else 'write'} {path}")
            text = file.content.decode(errors="replace")
            if path == layout.CONFIG:
                written = configuration.written_in(text)
                text = configuration.dump(
                    {name: "(hidden)" if "join-token" in name else written[name] for name in written}
                )
            elif path == layout.ENVIRONMENT:
                text = "\n".join(f"{line.partition('=')[0]}=(hidden)" for line in text.splitlines())
            elif path != layout.KUBELET_DROP_IN:
                continue
            for line in filter(None, text.splitlines()):
                say(f"    {line}")
