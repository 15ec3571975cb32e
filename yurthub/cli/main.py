"""The entry point of `yurthub`: runs the daemon or a subcommand, and has `health`, `status` and `kubeconfig`."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import yaml

from kubewire.errors import ConfigError
from kubewire.runtime import flags, footprint, logs
from kubewire.runtime.program import print_table, printable, release, run_command, run_daemon
from poolapi.fleet import duration_in_words, in_words
from yurthub import config
from yurthub.cli import hub_status
from yurthub.cli.install import layout

_OUTAGES_SHOWN = 5


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("yurthub", _dispatch, arguments)


def _dispatch(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        return _daemon(arguments)
    if arguments[0] not in SUBCOMMANDS:
        hint = flags.suggestion(arguments[0], SUBCOMMANDS)
        raise ConfigError(f"unknown subcommand{hint}; there are {', '.join(SUBCOMMANDS)}")
    return SUBCOMMANDS[arguments[0]](arguments[1:])


def daemon_parser() -> flags.Parser:
    parser = flags.Parser(
        prog="yurthub",
        usage=f"yurthub FLAG ...\n       yurthub {' | '.join(SUBCOMMANDS)} [--help]",
        description="A node's proxy to the apiserver, which shares pool-scope reads with its node and its pool.",
    )
    parser.add_argument("--version", action="version", version=f"yurthub {release()}")
    config.add_flags(parser)
    return parser


def _daemon(arguments: Sequence[str]) -> int:
    settings = config.load_settings(daemon_parser(), arguments)
    logs.configure_logs(settings.log_level, settings.log_format)
    footprint.import_aiohttp_as_server()
    from yurthub.daemon import run_hub  # the subcommands start faster without it

    return run_daemon(lambda essentials: run_hub(settings, essentials))


def _parser(name: str, description: str, address_flag: str, port_flag: str) -> flags.Parser:
    parser = flags.Parser(prog=f"yurthub {name}", description=description)
    parser.flag(
        "--config",
        flags.path,
        "FILE",
        "the hub's configuration, to take the address and port from (default: the installed one)",
    )
    parser.flag(address_flag, flags.host, "ADDRESS", "as given to the hub", dest="address")
    parser.flag(port_flag, flags.port, "PORT", "as given to the hub", dest="port")
    return parser


def _where(parsed: Any, address_setting: str, port_setting: str, default_port: str) -> tuple[str, int]:
    # The file may have been edited since the hub started. Users other than root can read neither.
    installed = (each for each in (layout.RUNNING_CONFIG, layout.CONFIG) if os.access(each, os.R_OK))
    path = parsed.config or (None if parsed.address and parsed.port else next(installed, None))
    configured = config.read_config(path) if path else {}
    address = parsed.address or configured.get(address_setting, "127.0.0.1")
    return flags.reachable(address), parsed.port or configured.get(port_setting, int(default_port))


def _ask_status(parsed: Any) -> hub_status.Status:
    return hub_status.status(*_where(parsed, "bind_address", "serve_port", config.SERVE_PORT))


def _verdict(status: dict[str, Any]) -> str:
    return "\n  ".join([status["health"], *status["problems"]])


def _health(arguments: Sequence[str]) -> int:
    about = "Exits with 0 if the hub is healthy, 1 if it is degraded but serving, and 2 if it is not serving."
    status = _ask_status(_parser("health", about, "--bind-address", "--serve-port").parse(arguments))
    print(_verdict(status))
    return hub_status.EXIT_CODES[status["health"]]


def _status(arguments: Sequence[str]) -> int:
    parser = _parser("status", "Shows the hub's role and what it mirrors.", "--bind-address", "--serve-port")
    parser.flag("-o --output", flags.one_of("text", "json"), "FORMAT", "text or json", default="text")
    parsed = parser.parse(arguments)
    status = _ask_status(parsed)
    if "node" not in status:
        print(f"yurthub: no hub answers at {status['problems'][0]}", file=sys.stderr)
        return hub_status.EXIT_CODES["not serving"]
    if parsed.output == "json":
        print(json.dumps(status, indent=2))
        return 0
    cloud = status["cloud"]
    print(f"Node:   {status['node']}, with release {status['release']}\nPool:   {status['pool'] or 'none'}")
    print(f"Role:   {status['role']} ({status['reason']})")
    print(f"Cloud:  {cloud['server']}, {cloud['protocol'] if cloud['healthy'] else 'not healthy'}")
    if relay := status.get("relay"):
        carried = f"; it carries {', '.join(relay['tunnels'])}" if relay["tunnels"] else ""
        print(f"Relay:  {relay['reason']}{carried}")
    if tunnel := status.get("tunnel"):
        print(f"Tunnel: {'' if tunnel['connected'] else 'not '}connected to {tunnel['server'] or 'the gateway'}")
    if cache := status.get("cache"):
        print(f"Cache:  {cache['entries']} entries, {cache['bytes'] / 2**20:.1f} of {cache['limit'] / 2**20:g} MiB")
    if (images := status.get("images")) and images["serving"]:
        held = f"{images['layers']} layers, {images['bytes'] / 2**20:.0f} of {images['capacity'] / 2**20:.0f} MiB"
        print(f"Images: {held}, shared with {', '.join(images['neighbours']) or 'no neighbour'}")
        for each in images["downloads"]:
            way = " from the registry" if each["fetching"] else ""
            print(f"        {each['digest'][:19]}: {each['bytes'] / 2**20:.1f} of {each['size'] / 2**20:.1f} MiB{way}")
    if (events := status.get("events")) and (
        events["waiting"] or events["delivered"] or any(events["dropped"].values())
    ):
        dropped = "".join(f", {count} {why}" for why, count in events["dropped"].items() if count)
        reason = f" ({events['reason']})" if events["reason"] else ""
        print(f"Events: {events['waiting']} waiting{reason}, {events['delivered']} delivered{dropped}")
    if traffic := status.get("traffic"):
        crossed, delivered = (sum(each[key] for each in traffic.values()) for key in ("linkBytes", "deliveredBytes"))
        print(f"Shared: {crossed / 1e6:.2f} MB on the link, {delivered / 1e6:.2f} MB delivered to this node's clients")
    print(*map(printable, _fleet_lines(status)), f"Health: {_verdict(status)}\n", sep="\n")
    rows = [
        (
            name,
            each["source"],
            "yes" if each["synced"] else "no",
            each["objects"],
            each["resourceVersion"],
            each["watchers"],
            each["reason"],
        )
        for name, each in status["resources"].items()
    ]
    if rows:
        print_table([("RESOURCE", "SOURCE", "SYNCED", "OBJECTS", "VERSION", "WATCHERS", "WHY"), *rows])
    else:
        print("No mirrors: no client has listed or watched a pool-scope resource lately.")
    return 0


def _fleet_lines(status: dict[str, Any]) -> Iterator[str]:
    usage = status.get("usage") or {"linkBytes": None, "outages": [], "offlineSeconds": None}
    if counts := usage["linkBytes"]:
        today, month, saved = (in_words(counts[key]) for key in ("today", "thisMonth", "savedThisMonth"))
        yield f"Link:   {today} on {counts['day']}, {month} in that month; sharing saved {saved}"
    outages = [f"{duration_in_words(each['seconds'])}, until {each['endedAt']}" for each in usage["outages"]]
    if usage["offlineSeconds"] is not None:
        outages.insert(0, f"{duration_in_words(usage['offlineSeconds'])} so far")
    yield from (f"{'' if place else 'Outage:':8}{text}" for place, text in enumerate(outages[:_OUTAGES_SHOWN]))
    if settings := status.get("poolSettings"):
        why = f" ({settings['message']})" if settings["message"] else ""
        in_force = ", ".join(settings["inForce"]) or "none"
        yield f"Config: revision {settings['revision']} is {settings['state']}{why}; from the pool: {in_force}"


def _kubeconfig(arguments: Sequence[str]) -> int:
    about = "Prints a kubeconfig that points at the hub. It holds no credential: see --node-users."
    parsed = _parser("kubeconfig", about, "--bind-proxy-address", "--proxy-port").parse(arguments)
    server = f"http://{flags.authority(*_where(parsed, 'bind_proxy_address', 'proxy_port', config.PROXY_PORT))}"
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "yurthub",
        "clusters": [{"name": "yurthub", "cluster": {"server": server}}],
        "users": [{"name": "node", "user": {}}],
        "contexts": [{"name": "yurthub", "context": {"cluster": "yurthub", "user": "node", "namespace": "default"}}],
    }
    print(yaml.safe_dump(document, sort_keys=False), end="")
    return 0


def _cache(arguments: Sequence[str]) -> int:
    from yurthub.cli import cache  # here and below: the other subcommands start faster without it

    return cache.run(arguments)


def _doctor(arguments: Sequence[str]) -> int:
    from yurthub.cli.doctor import command

    return command.run(arguments)


def _pods(arguments: Sequence[str]) -> int:
    from yurthub.cli.node import pods

    return pods.run(arguments)


def _logs(arguments: Sequence[str]) -> int:
    from yurthub.cli.node import logs

    return logs.run(arguments)


def _restart(arguments: Sequence[str]) -> int:
    from yurthub.cli.node import restart

    return restart.run(arguments)


def _install(arguments: Sequence[str]) -> int:
    from yurthub.cli.install import install, transaction

    return transaction.reported(install.run, arguments)


def _uninstall(arguments: Sequence[str]) -> int:
    from yurthub.cli.install import transaction, uninstall

    return transaction.reported(uninstall.run, arguments)


def _reconcile(arguments: Sequence[str]) -> int:
    from yurthub.cli.install import reconcile, transaction

    return transaction.reported(reconcile.run, arguments)


def _upgrade(arguments: Sequence[str]) -> int:
    from yurthub.cli.install import transaction, upgrade

    return transaction.reported(upgrade.run, arguments)


SUBCOMMANDS: dict[str, Callable[[Sequence[str]], int]] = {
    "install": _install,
    "uninstall": _uninstall,
    "reconcile": _reconcile,
    "upgrade": _upgrade,
    "doctor": _doctor,
    "health": _health,
    "status": _status,
    "kubeconfig": _kubeconfig,
    "cache": _cache,
    "pods": _pods,
    "logs": _logs,
    "restart": _restart,
}
