"""`make demo-offline`: a real node loses its link and then its power, and comes back without the cloud."""

from __future__ import annotations

import sys
import textwrap
from pathlib import Path

from lab.node import Container, missing
from lab.processes import eventually
from lab.programs import program
from lab.script import ProgressLog, run_script
from lab.shop import DEFAULT, TOKEN, Shop, open_shop


def _addresses(containers: dict[str, Container]) -> str:
    return ", ".join(f"{name} at {each.address}" for name, each in sorted(containers.items()))


async def _outage(shop: Shop, log: ProgressLog) -> bool:
    say, hub = log.say, shop.node.hub
    before, token = await shop.running(), await shop.in_till("cat", TOKEN)
    say(f"  running: {_addresses(before)}")
    renewed = await shop.node_is_ready()

    say("The link to the cloud is cut")
    await hub.link.cut()
    say("The power fails: kubelet, containerd, kube-proxy, CoreDNS, the pods and the hub are killed, and started again")
    boot = await shop.reboot()
    after = await shop.running()
    say(f"  {boot.pods_running:.1f} s after kubelet's start the pods run: {_addresses(after)}")
    mounted = [await shop.in_till("cat", path) for path in ("/config/tea", "/secret/code", TOKEN)]
    whose = "the same" if mounted[2] == token else "ANOTHER"
    say(f"  the till has its ConfigMap (tea: {mounted[0]}), its Secret ({len(mounted[1])} bytes) and {whose} token")
    answer = await shop.stock_answers()
    say(f"  after {boot.service_answering:.1f} s http://stock resolves, and {answer} answers at its new address")
    refused = await hub.api.call("DELETE", f"{DEFAULT}/pods/kiosk")
    say(f"  a delete gets {refused.status}: {refused.json['message']}")
    print(f"\n$ yurthub status\n{textwrap.indent((await hub.command('status')).out, '  ')}")

    say("Meanwhile in the cloud, kiosk is deleted, scales is added and the price of tea is changed")
    await shop.change_in_the_cloud()
    say("The link returns")
    await hub.link.restore()
    await eventually(hub.reaches_cloud, "the hub to notice")
    await shop.node_is_ready(renewed)
    say("  the node is Ready")
    final = await shop.changes_arrive()
    restarted = [name for name in ("till", "stock-1") if final[name].id != after[name].id]
    say(f"  running: {_addresses(final)}; tea costs {await shop.in_till('cat', '/config/tea')}")
    say(f"  restarted since the boot: {', '.join(restarted) or 'none'}")
    return mounted == ["3", "open sesame", token] and refused.status == 503 and not restarted


async def _demo(folder: Path) -> bool:
    if lacking := missing():
        print("This demo runs a real node, which needs:", *lacking, sep="\n  ", file=sys.stderr)
        return False
    await program("kubelet")
    log = ProgressLog()
    log.say("Starting a cloud, and a node whose kubelet, kube-proxy and CoreDNS reach it only through the hub")
    async with open_shop(folder) as shop:
        held = await _outage(shop, log)
    log.say("Every process has been stopped")
    return held


if __name__ == "__main__":
    sys.exit(run_script(_demo))
