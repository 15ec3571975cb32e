"""Command lines in the manner of Go programs, whose mistakes are reported in one line."""

from __future__ import annotations

import argparse
import ipaddress
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from urllib.parse import urlsplit

from kubewire.api.durations import parse_duration
from kubewire.api.resources import is_dns_subdomain
from kubewire.errors import ConfigError

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that raises ConfigError for a mistake, in place of printing its usage and exiting."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **settings})

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message.removeprefix("argument "))

    def flag(self, name: str, parse: Callable[[str], Any], metavar: str, text: str, **settings: Any) -> None:
        """Adds a flag.

        `parse` converts its text, or raises ValueError with the cause. Give a default as it is typed.
        """

        def checked(value: str) -> Any:
            try:
                return parse(value)
            except ValueError as error:
                raise argparse.ArgumentTypeError(str(error)) from None

        if parse is boolean:
            settings |= {"nargs": "?", "const": True}
        if isinstance(settings.get("default"), str) and settings["default"] is not argparse.SUPPRESS:
            text += f" (default: {settings['default']})"
        self.add_argument(*name.split(), type=checked, metavar=metavar, help=text, **settings)

    def hidden_flag(self, name: str, parse: Callable[[str], Any], dest: str) -> None:
        """Adds a flag that is left out of the help, and out of the result unless it is given."""
        self.flag(name, parse, "VALUE", argparse.SUPPRESS, dest=dest, default=argparse.SUPPRESS)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        return self.parse_args(arguments)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses unknown flags here and not in `parse_args`, so that a subcommand can suggest one of its own."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            # The name only: what follows a misspelt flag may be a token.
            name = unknown[0].partition("=")[0]
            problem = f"unknown flag {name}" if name.startswith("-") else "an argument belongs to no flag"
            raise ConfigError(f"{problem}{suggestion(name, self._option_string_actions)}; see --help")
        return parsed, []


def suggestion(wrong: str, known: Iterable[str]) -> str:
    import difflib  # only for a mistake

    close = difflib.get_close_matches(wrong, list(known), n=1, cutoff=0.75)
    return f" (did you mean {close[0]}?)" if close else ""


def boolean(text: str) -> bool:
    if text.lower() in ("true", "t", "1", "yes", "on"):
        return True
    if text.lower() in ("false", "f", "0", "no", "off"):
        return False
    raise ValueError(f"{text!r} is neither true nor false")


def integer(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text) or not least <= int(text) <= most:
            raise ValueError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


port = integer(1, 65535)


def positive_duration(text: str) -> float:
    seconds = parse_duration(text)
    if not seconds:
        raise ValueError("it must be longer than 0")
    return seconds


def size(text: str) -> int:
    """Parses a number of bytes, written as in Kubernetes: 256Mi or 1G."""
    found = re.fullmatch(r"([0-9]{1,15})(?:([kKMG])(i?))?", text)
    if not found:
        raise ValueError(f"{text!r} is not a size such as 256Mi or 1G")
    power = " KMG".index((found[2] or " ").upper())
    return int(int(found[1]) * (1024 if found[3] else 1000) ** power)


def one_of(*choices: str) -> Callable[[str], str]:
    """Returns a parser of these words, in any case."""
    by_lower_case = {each.lower(): each for each in choices}

    def parse(text: str) -> str:
        if text.lower() not in by_lower_case:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return by_lower_case[text.lower()]

    return parse


def several(parse: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    """Returns a parser of a comma-separated list, which may be empty."""
    return lambda text: tuple(dict.fromkeys(parse(item.strip()) for item in text.split(",") if item.strip()))


def path(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError(f"{text!r} is not a path")
    return Path(text)


def dns_name(text: str) -> str:
    if not is_dns_subdomain(text):
        raise ValueError(f"{text!r} is not a name of lower-case letters, digits, '-' and '.'")
    return text


def host(text: str) -> str:
    """Parses an IP address or a DNS name."""
    try:
        return str(ipaddress.ip_address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        if not is_dns_subdomain(text.lower()) or any(len(label) > 63 for label in text.split(".")):
            raise ValueError(f"{text!r} is neither an IP address nor a host name") from None
        return text.lower()


def host_and_port(text: str) -> tuple[str, int]:
    name, colon, number = text.rpartition(":")
    if not colon:
        raise ValueError(f"{text!r} is not HOST:PORT")
    return host(name or "0.0.0.0"), port(number)


def authority(name: str, number: int) -> str:
    return f"[{name}]:{number}" if ":" in name else f"{name}:{number}"


def reachable(bound_host: str) -> str:
    """An address at which this machine reaches its own listener."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound_host, bound_host)


def https_url(text: str) -> str:
    """Parses a server's URL. `https://` may be left out, as it may for client-go."""
    return _url(
        text if "://" in text else f"https://{text}", ("https",), f"{text!r} is not a URL such as https://host:6443"
    )


def http_or_https_url(text: str) -> str:
    return _url(text, ("http", "https"), f"{text!r} is not a URL that begins with https:// or http://")


def _url(url: str, schemes: tuple[str, ...], refusal: str) -> str:
    if "@" in url or "?" in url or "#" in url:
        raise ValueError("a server's URL must not hold a user, a password or a query")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in schemes and parts.port != 0 and re.fullmatch(r"[!-~]+", url)
        host((parts.hostname or "").removesuffix("."))
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(refusal)
    return url.rstrip("/")
