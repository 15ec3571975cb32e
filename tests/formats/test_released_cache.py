"""A hub that is upgraded while it is offline answers all that the earlier release did.

hub-0.1.0/ has the files that release 0.1.0 wrote, what its `cache list` printed, and what it answered from them with no
cloud. The key and the tokens were made for the sample, by a cluster that no longer exists.
"""

import base64
import json
import shutil
import sys
from pathlib import Path

from lab.api import Api
from lab.processes import Daemon, accepts_connections, as_flags, free_port, run

SAMPLE = Path(__file__).parent / "hub-0.1.0"
YURTHUB = Path(sys.executable).parent / "yurthub"


def kubeconfig_with_no_cloud(folder):
    cluster = {"server": f"https://127.0.0.1:{free_port()}", "certificate-authority": "ca.crt"}
    content = {
        "clusters": [{"name": "a", "cluster": cluster}],
        "users": [{"name": "a", "user": {"token": "unused"}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    }
    (path := folder / "kubeconfig").write_text(json.dumps(content))
    return path


def described(listing):
    return {
        (each["owner"], each["kind"], each["resource"], each["selection"]) for each in json.loads(listing)["entries"]
    }


async def test_the_cache_of_0_1_0_opens_whole_and_gives_the_same_answers(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    proxy, management = free_port(), free_port()
    own = as_flags({"root-dir": tmp_path, "node-name": "shop-a"})
    flags = {"kubeconfig": kubeconfig_with_no_cloud(tmp_path), "proxy-port": proxy, "serve-port": management}
    flags |= {"proxy-secure-port": 0, "enable-dummy-if": "false"}
    hub = Daemon(tmp_path / "hub.log", YURTHUB, *own, *as_flags(flags), ready=lambda: accepts_connections(proxy))
    api = Api(f"http://127.0.0.1:{proxy}")
    try:
        await hub.start()
        for asked in json.loads((SAMPLE / "answers.json").read_text()):
            reply = await api.call(asked["method"], asked["target"], asked["body"], asked["headers"])
            assert reply.status == asked["status"], asked["target"]
            if answer := asked.get("answer"):
                assert (base64.b64encode(reply.body).decode() if isinstance(answer, str) else reply.json) == answer
        await hub.stop()
    finally:
        await api.close()
        await hub.kill()
    (await run(YURTHUB, "cache", "verify", *own)).checked()
    listing = (await run(YURTHUB, "cache", "list", "-o=json", *own)).checked()
    assert described(listing) >= described((SAMPLE / "entries.json").read_text())
