"""The way to a registry as containerd's files and proxy settings have it."""

import contextlib
import ssl
from datetime import timedelta

import pytest
from aiohttp import web
from cryptography import x509

from kubewire.client.dial import Traffic
from kubewire.errors import WireError
from kubewire.pki.authority import Authority, host_name, node_subject
from lab.processes import free_port
from lab.registry import MANIFEST
from yurthub.images.connections import Connections
from yurthub.images.names import MANIFESTS, Credential, Pull, digest_of
from yurthub.images.registry import Registries

NAME = "registry.lab.invalid"
PULL = Pull(NAME, "till", MANIFESTS, "1", Credential(b"shop", b"s3cret"))


def manifest():
    return web.Response(body=b"{}", content_type=MANIFEST, headers={"Docker-Content-Digest": digest_of(b"{}")})


@contextlib.asynccontextmanager
async def serving(handler, tls=None):
    await (runner := web.ServerRunner(web.Server(handler), shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port(), ssl_context=tls).start()
    yield f"{'https' if tls else 'http'}://127.0.0.1:{port}"
    await runner.cleanup()


async def describe(folder, hosts, **environment):
    (folder / NAME).mkdir(exist_ok=True)
    (folder / NAME / "hosts.toml").write_text(hosts)
    connections = Connections(environment, Traffic(), lambda: False)
    registries = Registries(connections, [str(folder)], [10273], lambda: False)
    registries.listed = {NAME: f"http://{NAME}"}
    try:
        return (await registries.describe(PULL)).digest
    finally:
        connections.close_idle(0)


@pytest.fixture
def mutual_tls(tmp_path):
    authority, subject = Authority.create("registry"), x509.Name([node_subject("any")])
    (tmp_path / "ca.crt").write_bytes(authority.pem)
    pair = authority.issue(subject, [host_name("127.0.0.1")], timedelta(days=1), serves=True)
    (tmp_path / "own.pem").write_bytes(b"".join(pair))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.crt")
    context.load_cert_chain(tmp_path / "own.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    return context


OWN_TLS = 'ca = "../ca.crt"\nclient = "../own.pem"\n'


async def test_a_mirror_gets_its_ca_certificate_path_and_header_and_no_credential_unasked(tmp_path, mutual_tls):
    async def handle(request):
        seen.append((request.raw_path, request.headers.get("X-Shop"), request.headers.get("Authorization")))
        return manifest()

    seen = []
    async with serving(handle, mutual_tls) as url:
        hosts = f'server = "{url}/cache"\noverride_path = true\nheader = {{ X-Shop = "7" }}\n'
        with pytest.raises(WireError, match="not trusted"):
            await describe(tmp_path, hosts)
        assert await describe(tmp_path, hosts + OWN_TLS) == digest_of(b"{}")
    assert seen == [(f"/cache/till/manifests/1?ns={NAME}", "7", None)]


async def test_a_registry_with_tls_cannot_have_the_password_sent_in_the_clear(tmp_path, mutual_tls):
    async def tokens(request):
        seen.append(request)
        return web.json_response({"token": "any"})

    async def registry(request):
        return web.Response(status=401, headers={"WWW-Authenticate": f'Bearer realm="{realm}"'})

    seen = []
    async with serving(tokens) as realm, serving(registry, mutual_tls) as url:
        with pytest.raises(WireError, match="plain HTTP"):
            await describe(tmp_path, f'server = "{url}"\n{OWN_TLS}')
    assert seen == []


async def test_a_proxy_gets_the_request_and_the_registry_cannot_redirect_it_to_loopback(tmp_path):
    async def proxy(request):
        seen.append((request.raw_path, request.headers["Host"], request.headers["Proxy-Authorization"]))
        return manifest() if len(seen) == 1 else web.Response(status=307, headers={"Location": f"{url}/secret"})

    seen = []
    async with serving(proxy) as url:
        variables = {"HTTP_PROXY": url.replace("//", "//a:b@")}
        assert await describe(tmp_path, "", **variables) == digest_of(b"{}")
        with pytest.raises(WireError, match="loopback"):
            await describe(tmp_path, "", **variables)
    assert seen == [(f"http://{NAME}/v2/till/manifests/1", NAME, "Basic YTpi")] * 2
