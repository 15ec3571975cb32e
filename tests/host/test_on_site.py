"""On an installed node, the commands for a site find the hub, the runtime and the logs with no flag."""

import pytest

from lab.host import start_host
from lab.processes import eventually
from tests.support.hosts import start_pod, succeeds

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

YURTHUB = "/opt/yurthub/bin/yurthub"


async def test_offline_on_an_installed_node(site):
    host = await start_host(site, "inside")
    await host.join()
    pod = await start_pod(site.cluster, host, "till")
    await succeeds(host, host.bundle("1.0"), "install")

    async def is_ready(restarts):
        outcome = await host.run(YURTHUB, "pods")
        print(outcome)
        return outcome.code == 0 and outcome.out.split()[9:13] == ["yes", "1/1", "Running", restarts]

    await eventually(lambda: is_ready("0"), "the pod to be listed", 120)
    assert "/v1/pods" in await succeeds(host, YURTHUB, "cache", "list")

    await host.machine.write("/etc/yurthub/cache.key", "0123456789abcdef" * 4, "600")
    credential = "[Service]\nLoadCredential=yurthub-cache-key:/etc/yurthub/cache.key\n"
    await host.machine.write("/etc/systemd/system/yurthub.service.d/key.conf", credential)
    await succeeds(host, "sh", "-ec", "systemctl daemon-reload; systemctl restart yurthub")
    await eventually(lambda: not host.machine.path("/var/lib/yurthub/cache.key").exists(), "the new key to be in use")
    await succeeds(host, YURTHUB, "cache", "verify")
    await succeeds(host, YURTHUB, "doctor", "--checks", "cache")

    await host.link.cut()
    assert "serves on 8080" in await succeeds(host, YURTHUB, "logs", pod)
    assert "is running again" in await succeeds(host, YURTHUB, "restart", pod)
    await eventually(lambda: is_ready("1"), "the restart to be listed", 120)

    archive = "/var/log/support.tar.gz"
    assert "no DNS pod answers in the site" in (await host.run(YURTHUB, "doctor", "--bundle", archive)).out
    for name, part in (("yurthub.log", "the hub is serving"), ("kubelet.log", "kubelet["), ("pods.json", "Running")):
        assert part in await succeeds(host, "tar", "-xzOf", archive, f"yurthub-support/{name}")
    assert (await host.run("tar", "-xzOf", archive, "yurthub-support/missing.txt")).checked() == ""
