"""What every command and daemon needs to run, apart from the Kubernetes API itself.

A command parses its `flags` inside `program.run_command`, which prints a ConfigError as one line. A daemon then enters
`program.run_daemon`, which runs the event loop until SIGTERM.

- Concurrency: `tasks` has task ownership, signals, back-off and pacing. `restarts` reruns a task that has crashed, and
  `sliced_jobs` runs long computations without blocking the event loop.
- Files: `documents` reads operators' YAML and JSON, `files` writes atomically, and `database` wraps SQLite.
- Reporting: `logs`, `metrics`, and `systemd` for readiness and the watchdog.
- The machine: `clock` tells the time when the system clock is wrong, and `footprint` keeps memory use down.
- `recent` bounds a dictionary to its newest entries.
"""
