"""An operator who has only kubectl sees a shop's faults, and changes its settings. All values are the defaults."""

import asyncio
import json
import time
from types import SimpleNamespace

import pytest

from kubewire.version import VERSION
from tests.support.alerts import firing
from tests.support.kubeadm import (
    install_chart,
    is_healthy,
    reaches_stock,
    reboot,
    routed_cluster,
    saved,
    start_shop,
    status,
    until,
    web_pod,
)
from tests.support.manual import commands, shown

SHOWN_WITHIN, UNDONE_WITHIN = 60, 180


@pytest.fixture(scope="module")
async def lab(tmp_path_factory, release, programs):
    async with routed_cluster(tmp_path_factory.mktemp("fleet"), programs) as cluster:
        await install_chart(cluster, release)
        shop, tills, _ = await start_shop(cluster, release)
        yield SimpleNamespace(cluster=cluster, shop=shop, tills=tills, till=tills[1])


async def hubs(cluster):
    return {each["metadata"]["name"]: each["status"] for each in (await cluster.get("hubs.yurthub.io"))["items"]}


async def all_is_well(lab):
    async def well():
        found = (await hubs(lab.cluster)).values()
        return [(each.get("health"), each.get("offlineReady")) for each in found] == [("healthy", True)] * 2

    await until(well, "both hubs to be healthy and offline-ready", 300)


async def fleet_alerts(cluster):
    """The alerts that would fire, if the leading manager's metrics stayed as they are now."""
    lease = await cluster.get("-n yurthub-system lease yurthub-manager")
    pod = await cluster.get(f"-n yurthub-system pod {lease['spec']['holderIdentity'].partition('_')[0]}")
    scraped = await cluster.cloud.sh(f"busybox wget -qO- http://{pod['status']['podIP']}:10271/metrics")
    return await firing(scraped, cluster.folder)


async def shows(lab, fault, words, alert):
    """Causes a fault on `lab.till`, and waits for it in both tables and among the alerts."""
    await all_is_well(lab)
    assert await fleet_alerts(lab.cluster) == set()
    await fault()
    began = time.monotonic()

    async def in_both():
        table = await lab.cluster.sh(*commands("fleet", "See every site"))
        rows = {line.split()[0]: line for line in table.splitlines() if line}
        return words in rows[lab.till.name] and lab.till.name in rows["shop"].rpartition(" MB ")[2] and table

    table = await until(in_both, f"{words!r} in kubectl get")
    print(f"After {time.monotonic() - began:.0f} s, where the promise is {SHOWN_WITHIN}:\n{table}")
    assert alert in await fleet_alerts(lab.cluster)


async def test_the_overview_is_as_the_manual_shows_it(lab):
    await all_is_well(lab)

    async def overview():
        table = await lab.cluster.sh(*commands("fleet", "See every site"))
        return table.splitlines()[1].split()[:4] == ["shop", "2", "2", "2"] and table

    def headings(text):
        return [line.split() for line in text.splitlines() if line.startswith("NAME")]

    print(table := await until(overview, "the Pool to count its nodes"))
    assert headings(table) == headings(shown("fleet", "text")[0])
    found = (await hubs(lab.cluster)).values()
    assert {(each["release"], *sorted(each["certificates"])) for each in found} == {
        (VERSION, "ca", "node", "pool", "serving")
    }
    assert sorted(each["role"] for each in found) == ["follower", "leader"]


async def test_a_pod_that_would_not_survive_a_reboot(lab):
    pod = web_pod("fragile", lab.till, {"image": "unlisted.lab.invalid/tools:1", "imagePullPolicy": "Always"})
    await shows(lab, lambda: lab.cluster.apply(pod), "always pulls its image", "YurthubNotOfflineReady")
    await lab.cluster.sh("kubectl delete pod fragile")


async def test_a_stopped_hub(lab):
    stop = "systemctl stop yurthub.socket yurthub"
    await shows(lab, lambda: lab.till.sh(stop), "the hub was stopped", "YurthubHubOffline")
    await lab.till.sh("systemctl start yurthub")


async def test_a_hub_that_dies_without_a_word(lab):
    freeze = "systemctl kill --signal=STOP yurthub; systemctl stop --no-block yurthub.socket yurthub"
    await shows(lab, lambda: lab.till.sh(f"{freeze}; systemctl kill -s KILL yurthub"), " offline ", "YurthubHubOffline")
    await lab.till.sh("systemctl start yurthub")


async def test_a_wrong_pool(lab):
    wrong = "echo 'nodepool-name: other' >> /etc/yurthub/config.yaml; systemctl restart yurthub"
    await shows(lab, lambda: lab.till.sh(wrong), "--nodepool-name is other", "YurthubHubDegraded")
    await lab.till.sh("sed -i /nodepool-name/d /etc/yurthub/config.yaml; systemctl restart yurthub")


async def test_a_full_disk(lab):
    """The cache is moved to a small disk of its own, since the machine's is this computer's."""

    async def fill():
        await lab.till.sh("""
            mkdir /var/lib/small; mount -t tmpfs -o size=32m none /var/lib/small
            systemctl stop yurthub.socket yurthub; cp -a /var/lib/yurthub/cache/. /var/lib/small
            mount --bind /var/lib/small /var/lib/yurthub/cache; systemctl start yurthub
        """)

        async def is_reported_healthy():
            return (await hubs(lab.cluster))[lab.till.name]["health"] == "healthy"

        await until(is_reported_healthy, "the hub to be healthy on that disk")
        await lab.till.sh("cat /dev/zero > /var/lib/small/filler || true")

    await shows(lab, fill, "/var/lib/yurthub/cache is full", "YurthubHubDegraded")
    await lab.till.sh("systemctl stop yurthub.socket yurthub; umount /var/lib/yurthub/cache; systemctl start yurthub")


async def in_force(lab):
    return [((await status(each))["poolSettings"] or {}).get("inForce") for each in lab.tills]


async def set_settings(lab, settings):
    await lab.cluster.sh(
        f"kubectl patch pools.yurthub.io shop --type merge -p '{json.dumps({'spec': {'settings': settings}})}'"
    )


async def one_hub(lab, state):
    async def found():
        return [name for name, each in (await hubs(lab.cluster)).items() if each["settings"]["state"] == state]

    (name,) = await until(found, f"a hub to report {state}", 300)
    return (await hubs(lab.cluster))[name]["settings"]


async def test_a_setting_reaches_the_whole_site(lab):
    await all_is_well(lab)
    began = time.monotonic()
    await lab.cluster.sh(*commands("fleet", "Change a site's settings"))
    print(f"Both nodes had it after {time.monotonic() - began:.0f} s")
    assert await in_force(lab) == [{"cache-max-size": "1Gi"}] * 2
    assert [(await status(each))["cache"]["limit"] for each in lab.tills] == [2**30] * 2
    assert "the pool's cache-max-size overrides" in await lab.till.sh("yurthub install --cache-max-size 2Gi --dry-run")


async def test_an_invalid_setting_is_refused_with_its_reason(lab):
    await set_settings(lab, {"lb-mode": "fastest"})
    assert "lb-mode: 'fastest' is not one of sticky" in (await one_hub(lab, "Refused"))["message"]
    assert "YurthubSettingsStopped" in await until(lambda: fleet_alerts(lab.cluster), "an alert")


async def test_a_setting_that_cuts_the_hub_off_is_undone_on_the_one_node_that_tried_it(lab):
    async def last_turned_ready():
        nodes = (await lab.cluster.get("nodes"))["items"]
        return [
            it["lastTransitionTime"] for each in nodes for it in each["status"]["conditions"] if it["type"] == "Ready"
        ]

    before, began = await last_turned_ready(), time.monotonic()
    await set_settings(lab, {"lb-mode": None, "server-addr": "https://198.51.100.77:6443"})
    undone = await one_hub(lab, "Undone")
    print(f"Reported after {time.monotonic() - began:.0f} s, where the promise is {UNDONE_WITHIN}: {undone}")
    assert undone["message"].startswith("the hub did not reach the cloud")
    await all_is_well(lab)
    journals = [await each.sh("journalctl -u yurthub") for each in lab.tills]
    assert sorted(each.count(f"turn to try revision {undone['revision']}") for each in journals) == [0, 1]
    assert await last_turned_ready() == before
    await set_settings(lab, {"server-addr": None})


async def test_an_offline_site_keeps_its_settings_through_a_reboot_and_catches_up_when_it_returns(lab):
    await lab.cluster.sh("kubectl wait pools.yurthub.io/shop --for condition=SettingsApplied --timeout 5m")
    await asyncio.gather(*map(saved, lab.tills))
    counted = (await status(lab.till))["usage"]["linkBytes"]["thisMonth"]
    await lab.shop.cut()
    await lab.cluster.sh(*commands("fleet", "Change every site's settings"))

    async def is_offline():
        return (await lab.cluster.get("pools.yurthub.io shop"))["status"]["nodesOnline"] == 0

    await until(is_offline, "the site to be offline")
    assert await fleet_alerts(lab.cluster) == {"YurthubSiteOffline"}
    await reboot(*lab.tills)
    await reaches_stock(lab.till)
    assert await in_force(lab) == [{"cache-max-size": "1Gi"}] * 2
    await lab.shop.mend()

    async def has_caught_up():
        return await in_force(lab) == [{"cache-max-size": "1Gi", "mirror-idle-timeout": "1h"}] * 2

    await until(has_caught_up, "the chart's default", 400)
    await all_is_well(lab)
    found = (await hubs(lab.cluster))[lab.till.name]
    assert (found["lastOutage"]["seconds"] > 40, found["linkBytes"]["thisMonth"] > counted) == (True, True)
    assert await is_healthy(lab.till)


async def test_uninstall_takes_the_hub_out_of_the_fleet(lab):
    await lab.till.sh("yurthub uninstall")
    assert list(await hubs(lab.cluster)) == ["till-1"]
    assert (
        await lab.till.sh("systemctl list-units --all --plain --no-legend 'yurthub*'; ls /run | grep -c doctor || true")
        == "0\n"
    )
