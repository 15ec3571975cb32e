"""A real registry behind a link, and hubs and containerds that pull from it."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web

from lab.containerd import Containerd
from lab.processes import accepts_connections, eventually, free_port
from lab.registry import Storage, TokenService, docker_registry
from tests.support.needs import need_program
from yurthub.cli.install import containerd_files, files
from yurthub.cli.install.containerd import version_of
from yurthub.images.setup import ContainerdSetup, MirrorCertificate

USER = ("shop", "s3cret-of-the-shop")


async def serve(site, handler, tls=None, port=None):
    """Serves on loopback until the site ends, and returns the port."""
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := port or free_port(), ssl_context=tls).start()
    site.on_close(runner.cleanup)
    return port


class Shop:
    """`link` carries all that the site sends to the registry, whose name is `registry`."""

    def __init__(self, site):
        self.site, self.storage, self.tokens = site, Storage(site.folder / "registry"), TokenService(site.folder)
        self.tokens.users.update([USER])

    async def start(self):
        need_program("docker-registry")
        site, port = self.site, free_port()
        auth = self.tokens.settings(f"http://127.0.0.1:{await serve(site, self.tokens.handle)}/token")
        daemon = docker_registry(self.storage.folder, f"127.0.0.1:{port}", lambda: accepts_connections(port), auth=auth)
        site.on_close(daemon.kill)
        await daemon.start()
        self.link = await site.link(port)
        self.registry = f"127.0.0.1:{self.link.port}"
        self.client = aiohttp.ClientSession()
        site.on_close(self.client.close)
        return self

    async def make_hub(self, short, *flags, pooled=True, registries=(), **settings):
        own = ["--image-mirror-port", port := free_port(), "--image-peer-port", free_port(), "--log-level", "debug"]
        own += ["--image-registries", ",".join([f"http://{self.registry}", *registries]), "--image-store-min-free", 0]
        own += ["--image-mirror-secure-port", secure_port := free_port()]
        hub = await self.site.make_hub(short, *own, "--relay-address", "127.0.0.1", *flags, pooled=pooled, **settings)
        hub.mirror_port, hub.secure_mirror_port = port, secure_port
        return hub

    async def met(self, *hubs):
        async def know_each_other():
            known = [(await each.status())["images"]["neighbours"] for each in hubs]
            return all({it.name for it in hubs} - {hub.name} <= set(its) for hub, its in zip(hubs, known, strict=True))

        await eventually(know_each_other, "the hubs to meet")

    async def add_containerd(self, hub, registry_settings=""):
        """Sets one up with the files that `yurthub install` would write. Call it before the hub starts."""
        need_program("containerd")
        scratch = tempfile.mkdtemp(prefix="yurthub-")  # a socket's path must be short
        node = Containerd(Path(scratch, "c"), registry_settings)

        async def close():
            await node.process.kill()
            shutil.rmtree(scratch)

        self.site.on_close(close)
        tls = MirrorCertificate.create()
        plan = containerd_files.plan(node.config, hub.secure_mirror_port, tls.authority, version_of("containerd"))
        for path, file in plan.files.items():
            files.put(path, file)
        setup = ContainerdSetup(tls, config_path=plan.config_path, mirror_port=hub.secure_mirror_port)
        (hub.folder / "containerd.json").write_bytes(msgspec.json.encode(setup))
        await node.process.start()
        return node

    @contextlib.asynccontextmanager
    async def open(self, hub, path, user=None, method="GET", ns=None, **headers):
        headers |= {"Authorization": aiohttp.encode_basic_auth(*user)} if user else {}
        url = f"http://127.0.0.1:{hub.mirror_port}/v2/{path}"
        async with self.client.request(method, url, params={"ns": ns or self.registry}, headers=headers) as reply:
            yield reply

    async def get(self, hub, path, user=None, **settings):
        """Returns the body of a success, and the status of a failure."""
        async with self.open(hub, path, user, **settings) as reply:
            return await reply.read() if reply.ok else reply.status

    def content(self, digest):
        return self.storage.path(digest).read_bytes()


async def downloads(hub):
    return (await hub.status())["images"]["downloads"]


async def has_received(hub, size):
    async def has():
        return any(each["bytes"] >= size for each in await downloads(hub))

    await eventually(has, f"{hub.name} to have {size} bytes")


def kept_by(hubs, digest):
    return [each for each in hubs if (each.folder / "images" / "blobs" / digest[7:]).exists()]
