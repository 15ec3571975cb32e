"""The `nfd-agent` command.

- `arguments` defines the subcommands and their flags, and `commands` runs them.
- `cluster_reports` builds the output of `match` and `clusters`, with `match_warnings`.
- `preview_report` builds that of `preview`.
- `printing` writes JSON, tables and errors.
"""

from nfd_agent.cli.commands import main

__all__ = ["main"]
