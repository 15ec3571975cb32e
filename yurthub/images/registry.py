"""A client for the pull half of the OCI distribution API, with Docker's token authentication.

A credential goes only to a configured host that asks for it, or to the token service which that host names.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Mapping, Sequence
from functools import partial
from typing import TypeVar
from urllib.parse import urlencode, urljoin, urlsplit

import msgspec

from kubewire import limits
from kubewire.client.messages import Response
from kubewire.errors import PEER_ERRORS, ConfigError, LinkError, WireError
from kubewire.runtime.clock import CLOCK
from kubewire.runtime.program import release
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import TaskOwner, now
from yurthub.images import hosts
from yurthub.images.connections import Connection, Connections, Origin
from yurthub.images.files import in_thread
from yurthub.images.hosts import Host
from yurthub.images.names import BLOBS, MANIFESTS, Credential, Pull, digest_of, is_digest
from yurthub.images.records import Answer

T = TypeVar("T")

LARGEST_MANIFEST = 4 * limits.MIB
REUSE_SECONDS = 10.0
"""How long a token, or an answer about a digest, is used again. A tag always gets new ones."""
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 10
_SMALL_BODY, _BODY_SECONDS = 64 * limits.KIB, 15.0
_SILENT_SECONDS = 15.0
_WORTH_RECONNECTING = 2 * limits.MIB
_Reply = tuple[Response, Connection]


class RefusedError(Exception):
    """The registry or its token service has answered with a failure."""

    def __init__(self, origin: Origin, status: int) -> None:
        super().__init__(f"{origin} answered {status}")
        self.status = status

    @property
    def is_denial(self) -> bool:
        return self.status in (401, 403)


REGISTRY_ERRORS = (RefusedError, ConfigError, *PEER_ERRORS)


class _Token(msgspec.Struct):
    """A token service's reply, which has either field."""

    token: str = ""
    access_token: str = ""


def parse_challenges(headers: Sequence[str]) -> dict[str, dict[str, str]]:
    """Returns the parameters of each WWW-Authenticate header, by its scheme in lower case."""
    found = {}
    for header in headers:
        scheme, _, rest = header[:4096].strip().partition(" ")
        pairs = re.findall(r'(\w+)=(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))', rest)
        found[scheme.lower()] = {name.lower(): re.sub(r"\\(.)", r"\1", quoted) or bare for name, quoted, bare in pairs}
    return found


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


async def _body(reply: Response, limit: int) -> bytes:
    with reply:
        try:
            async with asyncio.timeout(_BODY_SECONDS * (1 + limit // limits.MIB)):
                return await reply.read(limit)
        except TimeoutError:
            raise LinkError("the registry's reply did not end") from None


async def _finish(reply: Response) -> None:
    """Reads a reply that is not needed, so that its connection can be used again."""
    with contextlib.suppress(*PEER_ERRORS):
        await _body(reply, _SMALL_BODY)


class Registries:
    """Asks the listed registries. Each call raises one of REGISTRY_ERRORS."""

    def __init__(
        self,
        connections: Connections,
        config_path: Sequence[str],
        own_ports: Container[int],
        is_cut_off: Callable[[], bool],
    ) -> None:
        self._connections, self._config_path, self._own_ports = connections, config_path, own_ports
        self._is_cut_off = is_cut_off
        self.listed: Mapping[str, str] = {}
        """Each registry's URL, by its name."""
        self._logins: dict[tuple[str, str, Credential | None], tuple[str, float]] = {}
        self._silent: dict[str, tuple[str, float]] = {}
        """By URL, why a host could not be reached, and when."""

    def forget_old(self) -> None:
        self._logins = {key: each for key, each in self._logins.items() if now() - each[1] < REUSE_SECONDS}

    async def describe(self, pull: Pull) -> Answer:
        """Asks whether the caller may have this manifest or blob, and what it is."""

        async def ask(host: Host) -> Answer:
            try:
                reply, _ = await self._request(host, pull, "HEAD")
            except RefusedError as error:
                if pull.kind != BLOBS or not error.is_denial:
                    raise
                return await ask_by_get(host)  # ECR Public denies every HEAD of a blob
            await _finish(reply)
            digest = reply.header("docker-content-digest") if pull.is_tag else pull.reference
            size = _number(reply.header("content-length")) if reply.status == 200 else None
            if pull.kind == BLOBS and not size:
                return await ask_by_get(host)  # a URL may be signed for GET alone
            if not (size and is_digest(digest)):
                reply, _ = await self._succeeding(host, pull)
                content = await _body(reply, LARGEST_MANIFEST)
                digest, size = digest_of(content) if pull.is_tag else digest, len(content)
            media_type = reply.header("content-type").partition(";")[0].strip() if pull.kind == MANIFESTS else ""
            if pull.kind == MANIFESTS and media_type not in _MANIFEST_TYPES:
                raise WireError(f"{pull.registry} has sent no image's manifest")
            return Answer(CLOCK.now(), True, digest, size, media_type)

        async def ask_by_get(host: Host) -> Answer:
            reply, _ = await self._succeeding(host, pull, "bytes=0-0")
            await _finish(reply) if reply.status == 206 else reply.close()
            whole = reply.header("content-range").rpartition("/")[2]
            if (size := _number(whole if reply.status == 206 else reply.header("content-length"))) is None:
                raise WireError(f"{pull.registry} has sent no size")
            return Answer(CLOCK.now(), True, pull.reference, size)

        # A host that was silent a moment ago is not waited for again, unless a tag is resolved online.
        return await self._first(pull, ask, skip_silent=not pull.is_tag or self._is_cut_off())

    async def manifest(self, pull: Pull) -> bytes:
        async def ask(host: Host) -> bytes:
            content = await _body((await self._succeeding(host, pull))[0], LARGEST_MANIFEST)
            if digest_of(content) != pull.reference:
                raise WireError(f"the manifest from {Origin.of(host.url)} does not match its digest")
            return content

        return await self._first(pull, ask, skip_silent=True)

    @contextlib.asynccontextmanager
    async def blob(self, pull: Pull, offset: int, size: int) -> AsyncIterator[tuple[Response, Callable[[str], None]]]:
        """Opens a blob, and paces it. Yields the reply, and a function that breaks it off with a reason.

        A registry that ignores Range answers 200, from the first byte.
        """

        async def ask(host: Host) -> _Reply:
            reply, connection = await self._succeeding(host, pull, f"bytes={offset}-" if offset else "")
            if reply.status == 206 and not reply.header("content-range").startswith(f"bytes {offset}-"):
                reply.close()
                raise WireError(f"{connection.way.origin} has sent another range than was asked for")
            return reply, connection

        reply, connection = await self._first(pull, ask, skip_silent=False)
        tasks, end = TaskOwner(), connection.channel.received + size - offset

        def on_fast() -> None:
            can_resume = reply.status == 206 or reply.header("accept-ranges") == "bytes"
            if can_resume and end - connection.channel.received > _WORTH_RECONNECTING:
                connection.channel.close("the link has room for a larger window")

        with reply:
            tasks.spawn(self._connections.pace(connection, on_fast))
            try:
                yield reply, connection.channel.close
            finally:
                await tasks.close()

    async def _first(self, pull: Pull, ask: Callable[[Host], Awaitable[T]], *, skip_silent: bool) -> T:
        """Tries the hosts in containerd's order. The last one's failure counts, unless it is silent and one denied."""
        if not (url := self.listed.get(pull.registry)):
            raise ConfigError(f"{pull.registry} is no longer listed")
        failures: list[Exception] = []
        for host in await in_thread(hosts.hosts_of, pull.registry, url, self._config_path):
            origin = Origin.of(host.url)
            is_own = hosts.is_loopback(origin.host) and origin.port in self._own_ports
            if is_own or not (host.resolves if pull.is_tag else host.pulls):
                continue
            why, since = self._silent.get(host.url, ("", 0))
            if why and skip_silent and now() - since < _SILENT_SECONDS:
                failures.append(LinkError(why, sent=False))
                continue
            try:
                found = await ask(host)
            except REGISTRY_ERRORS as error:
                failures.append(error)
                if isinstance(error, LinkError) and not error.sent:
                    remember(self._silent, host.url, (str(error), now()), 64)
                    continue
                self._silent.pop(host.url, None)
                if isinstance(error, RefusedError) and error.status == 401 and not pull.credential:
                    raise  # containerd may have a login for this mirror, whose image is not that of the next host
            else:
                self._silent.pop(host.url, None)
                return found
        denials = [each for each in failures if isinstance(each, RefusedError) and each.is_denial]
        if not failures:
            raise ConfigError(f"containerd's hosts.toml leaves no host to ask for {pull.registry}")
        raise denials[0] if denials and isinstance(failures[-1], LinkError) else failures[-1]

    async def _succeeding(self, host: Host, pull: Pull, wanted: str = "") -> _Reply:
        reply, connection = await self._request(host, pull, "GET", wanted)
        if reply.status not in (200, 206):
            await _finish(reply)
            # What refuses after a redirect has not judged the caller. Its URL may merely have expired.
            raise RefusedError(connection.way.origin, reply.status if reply.status > 403 else 424)
        return reply, connection

    async def _request(self, host: Host, pull: Pull, method: str, wanted: str = "") -> _Reply:
        """Logs in if the host asks for that. Returns a failure only if a GET might still succeed."""
        origin, key = Origin.of(host.url), (host.url, pull.name, pull.credential)
        is_mirror = origin != Origin.of(self.listed.get(pull.registry, host.url))
        url = f"{host.url}/{pull.name}/{pull.path}" + (f"?{urlencode({'ns': pull.registry})}" if is_mirror else "")
        common = [("accept", ", ".join(_MANIFEST_TYPES) if pull.kind == MANIFESTS else "*/*")]
        common += [("range", wanted)] if wanted else []
        send = partial(self._following, host, method, url, common, may_downgrade=pull.kind == BLOBS)
        self.forget_old()
        reply, connection = await send("" if pull.is_tag else self._logins.get(key, ("", 0))[0])
        if reply.status == 401 and connection.way.origin == origin:
            await _finish(reply)
            login = await self._log_in(host, pull, parse_challenges(reply.header_values("www-authenticate")))
            remember(self._logins, key, (login, now()), 256)
            reply, connection = await send(login)
        if reply.status >= 400 and reply.status != 405 and connection.way.origin == origin:
            await _finish(reply)
            raise RefusedError(origin, reply.status)
        return reply, connection

    async def _log_in(self, host: Host, pull: Pull, challenges: dict[str, dict[str, str]]) -> str:
        """Returns the Authorization header that answers the challenge."""
        basic = pull.credential.authorization if pull.credential else ""
        if not (realm := challenges.get("bearer", {}).get("realm")):
            if basic and "basic" in challenges:
                return basic
            raise RefusedError(Origin.of(host.url), 401)
        # Only the right to pull is asked for, whatever else the challenge names.
        asked = {"scope": f"repository:{pull.name}:pull", "service": challenges["bearer"].get("service", "")}
        scopes = [each for each in challenges["bearer"].get("scope", "").split() if each.endswith(":pull")]
        query = urlencode([*asked.items(), *(("scope", each) for each in scopes if each != asked["scope"])])
        origin = Origin.of(realm)
        url = f"{realm}{'&' if urlsplit(realm).query else '?'}{query}"
        reply, connection = await self._following(host, "GET", url, [], basic, may_downgrade=False)
        content = await _body(reply, limits.MIB)
        if reply.status != 200:
            raise RefusedError(origin, reply.status if reply.status != 404 and connection.way.origin == origin else 424)
        try:
            found = msgspec.json.decode(content, type=_Token)
        except (msgspec.DecodeError, ValueError, RecursionError):
            found = _Token()
        if not re.fullmatch(r"[!-~]+", token := found.token or found.access_token):
            raise WireError(f"{origin} has sent no token")
        return f"Bearer {token}"

    async def _following(
        self, host: Host, method: str, url: str, common: list[tuple[str, str]], login: str, *, may_downgrade: bool
    ) -> _Reply:
        """Follows redirects. `login` goes only to the origin of `url`, and the host's own headers only to the host."""
        first, configured = Origin.of(url), Origin.of(host.url)
        for _ in range(_MOST_REDIRECTS):
            way = self._connections.way(url, host.tls, configured.host)
            if (configured.scheme, way.origin.scheme) == ("https", "http") and not may_downgrade:
                raise WireError(f"{configured} has named {way.origin}, which is plain HTTP")
            headers = [*common, ("user-agent", f"yurthub/{release()}")]
            headers += host.headers if way.origin == configured else ()
            if login and way.origin == first:
                headers = [*(each for each in headers if each[0] != "authorization"), ("authorization", login)]
            encoded = [(name.encode(), value.encode()) for name, value in headers]
            reply, connection = await self._connections.send(way, method, url, encoded)
            if reply.status not in _REDIRECTS:
                return reply, connection
            await _finish(reply)
            try:
                url = urljoin(url, reply.header("location"))
            except ValueError:
                raise WireError(f"{way.origin} has redirected to something that is not a URL") from None
        raise WireError(f"{first} has redirected {_MOST_REDIRECTS} times")
