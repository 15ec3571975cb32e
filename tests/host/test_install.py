"""`yurthub install` and `uninstall` on a running node: systemd, containerd, kubelet and a pod."""

import json

import pytest

from lab.host import start_host
from lab.host.host import KUBELET_CERTIFICATE, KUBELET_KUBECONFIG
from lab.joining import invite
from lab.node import settings
from lab.processes import eventually
from tests.support.hosts import (
    CONFIG,
    THROUGH_THE_HUB,
    expired_credential,
    fingerprint,
    kubelet_arguments,
    running_release,
    start_pod,
    status,
    succeeds,
)

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


async def running_node(site, short):
    host = await start_host(site, short)
    await host.join()
    await start_pod(site.cluster, host, "till")
    return host


@pytest.fixture(scope="module")
async def shared(site):
    host = await running_node(site, "shared")
    host.command = host.bundle("1.0")
    yield host
    await host.power_off()


@pytest.fixture
async def host(shared):
    """The test must leave it as it was, and must not have restarted its pod."""
    files, containers = await fingerprint(shared), await shared.runtime.containers()
    yield shared
    assert await fingerprint(shared) == files
    assert await shared.runtime.containers() == containers
    assert THROUGH_THE_HUB not in await kubelet_arguments(shared)


async def undone(host, *command):
    """The reason."""
    outcome = await host.run(*command)
    print(outcome.out, outcome.err)
    assert (outcome.code, outcome.err[-22:]) == (1, "The node is as it was\n")
    return outcome.err


async def refused(host, *command):
    outcome = await host.run(*command)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1), outcome
    return outcome.err


async def test_a_dry_run_changes_nothing_and_shows_no_secret(site, host):
    invitation = await invite(site.cluster)
    said = await succeeds(host, host.command, "install", "--dry-run", *invitation.flags)
    assert "Would write /etc/systemd/system/kubelet.service.d/zz-yurthub.conf" in said
    assert f"server-addr: {host.link.url}" in said
    assert invitation.token[7:] not in said
    await host.write_kubeconfig(**{"proxy-url": "http://edge:s3cret@127.0.0.1:3128"})
    said = await succeeds(host, host.command, "install", "--dry-run", *invitation.flags)
    await host.write_kubeconfig()
    assert "Would write /etc/yurthub/environment\n    HTTPS_PROXY=(hidden)\n" in said


async def test_doctor_examines_a_node_that_has_no_hub_yet(host):
    found = json.loads((await host.run(host.command, "doctor", "-o", "json")).out)["findings"]
    assert [each["check"] for each in found if each["verdict"] != "ok"] == ["hub", "identity", "coordinator", "kubelet"]
    assert "bypasses the hub" in found[-1]["message"]


async def test_what_cannot_be_served_is_refused_with_the_reason(host):
    async def reason(*flags):
        return await refused(host, host.command, "install", *flags)

    assert "there is no earlier release" in await reason("--rollback")
    assert "--root-dir" in await reason("--root-dir", "/data")
    assert "kubelet will use that port" in await reason("--proxy-secure-port", 0)
    assert "hides /root" in await reason("--cache-key-file", "/root/key")
    assert "is in use by kubelet (pid" in await reason("--serve-port", 10250)
    assert "--nodepool-name is required" in await reason("--embed-coordinator", ":10270")
    assert "this needs root" in await refused(host, "setpriv", "--reuid=1000", host.command, "install")

    assert "is not from a bundle" in await refused(host, host.bundle("0.8", "unset YURTHUB_BUNDLE"), "install")
    assert "another `yurthub install`" in await refused(
        host, "flock", "/run/yurthub-install.lock", host.command, "install"
    )
    await succeeds(host, "mount", "-t", "tmpfs", "-o", "size=8m", "none", "/opt/yurthub")
    assert "its disk has 8 MiB free" in await reason()
    await succeeds(host, "umount", "/opt/yurthub")

    damaged = host.bundle("0.9")
    (host.downloads / "0.9" / "systemd" / "yurthub.socket").write_text("[Sock")
    assert "yurthub.socket: is not what the manifest says" in await refused(host, damaged, "install")

    await host.machine.write("/etc/kubernetes/manifests/yurthub.yaml", "")
    assert "such as OpenYurt's" in await reason()
    await succeeds(host, "rm", "-r", "/etc/kubernetes/manifests")

    await host.machine.write("/etc/systemd/system/k3s-agent.service", "[Service]\nExecStart=/bin/sleep infinity\n")
    await host.machine.systemctl("start", "k3s-agent")
    assert "k3s runs kubelet itself" in await reason()
    await host.machine.systemctl("stop", "k3s-agent")
    await succeeds(host, "rm", "/etc/systemd/system/k3s-agent.service")

    await host.machine.systemctl("stop", "kubelet")
    assert "kubelet is not running" in await reason()
    await host.machine.systemctl("start", "kubelet")


async def test_a_wrong_ca_hash_is_undone_before_kubelet_is_touched(site, host):
    kubelet, invitation = await host.machine.show("kubelet", "MainPID"), await invite(site.cluster)
    flags = ("--join-token", invitation.token, "--discovery-token-ca-cert-hash", "sha256:" + "0" * 64)
    assert "is not a --discovery-token-ca-cert-hash" in await undone(
        host, host.command, "install", *flags, "--timeout=10s"
    )
    assert await host.machine.show("kubelet", "MainPID") == kubelet


async def test_containerds_setup_is_undone_by_a_failed_install_and_by_a_rollback(site):
    host, config = await running_node(site, "mirror"), "/etc/containerd/config.toml"
    await host.machine.write(config, own := settings.containerd())
    await succeeds(host, "sed", "-i", "s/ --config .*//", "/etc/systemd/system/containerd.service")
    await host.machine.systemctl("daemon-reload")
    await host.machine.systemctl("restart", "containerd")
    files, containers, invitation = await fingerprint(host), await host.runtime.containers(), await invite(site.cluster)
    command = host.bundle("1.0")
    flags = ("--join-token", invitation.token, "--discovery-token-ca-cert-hash", "sha256:" + "0" * 64, "--timeout=10s")
    await undone(host, command, "install", *flags)
    assert await fingerprint(host) == files
    assert (await host.journal("containerd")).count("containerd successfully booted") == 4

    without_mirror = host.bundle("0.9", '[ "$1" != --help ] || exit 0')
    await succeeds(host, without_mirror, "install", "--image-registries=")
    assert await succeeds(host, "cat", config) == own
    assert "Restarting containerd" in await succeeds(host, command, "install", "--image-registries", "lab.invalid")
    assert (await status(host))["images"]["serving"]
    await succeeds(host, command, "install", "--rollback")
    assert (await succeeds(host, "cat", config), await succeeds(host, "ls", "/etc/containerd")) == (
        own,
        "config.toml\n",
    )
    assert await host.runtime.containers() == containers
    await host.power_off()


async def test_a_kubelet_that_does_not_come_back_is_put_back_by_install_and_by_uninstall(host):
    fussy = "/etc/systemd/system/kubelet.service.d/20-fussy.conf"
    script = 'case "$*" in *yurthub*) echo "no such flag here"; exit 1;; esac; exec /opt/kubernetes/bin/kubelet "$@"'
    await host.machine.write("/usr/local/bin/fussy", f"#!/bin/sh\n{script}\n", "755")
    flags = "$KUBELET_KUBECONFIG_ARGS \\\n  $KUBELET_CONFIG_ARGS $KUBELET_EXTRA_ARGS"
    await host.machine.write(fussy, f"[Service]\nExecStart=\nExecStart=/usr/local/bin/fussy {flags}\n")
    await host.machine.systemctl("daemon-reload")
    reason = await undone(host, host.command, "install", "--timeout=15s")
    assert "kubelet did not come back" in reason
    assert "no such flag here" in reason
    await host.unit_is("kubelet", "active")

    async def refuses(pattern):
        await host.machine.write("/usr/local/bin/fussy", f"#!/bin/sh\n{script.replace('*yurthub*', pattern)}\n", "755")

    await refuses("nothing")
    await succeeds(host, host.command, "install")
    await refuses("*external")  # the last of its own flags
    assert "kubelet did not come back" in await undone(host, "yurthub", "uninstall", "--timeout=15s")
    await refuses("nothing")
    assert THROUGH_THE_HUB in await kubelet_arguments(host)
    await succeeds(host, "yurthub", "uninstall")
    await succeeds(host, "rm", fussy, "/usr/local/bin/fussy")
    await host.machine.systemctl("daemon-reload")


@pytest.mark.parametrize("signal", ["TERM", "KILL", "HUP"])
async def test_an_install_that_is_cut_short_is_undone_and_one_that_loses_its_terminal_goes_on(host, signal):
    waits = "until [ -e /etc/systemd/system/kubelet.service.d/zz-yurthub.conf ]; do kill -0 $!; sleep 0.1; done"
    script = f"{host.command} install & {waits}; kill -{signal} $!; wait $!"
    if signal == "TERM":
        assert "interrupted" in await undone(host, "sh", "-ec", script)
    elif signal == "HUP":
        assert "kubelet works through it" in await succeeds(host, "sh", "-ec", script)
        await succeeds(host, "yurthub", "uninstall")
    else:
        assert (await host.run("sh", "-ec", script)).code == 137
        assert "cut short" in (await host.run("yurthub", "doctor", "--checks=config")).out
        assert "An earlier run did not finish" in await succeeds(host, "yurthub", "uninstall")


async def test_a_bad_release_or_setting_is_undone_and_an_upgrade_works_offline(site, host):
    await succeeds(host, host.command, "install", *(await invite(site.cluster)).flags)
    installed = await fingerprint(host, state=False)
    broken = host.bundle("1.1", 'case "$1" in --config) echo "this release is broken" >&2; exit 1;; esac')
    assert "this release is broken" in await undone(host, broken, "install")
    wrong = ("--server-addr", "127.0.0.1:6443", "--proxy-port", 10262, "--timeout=10s")
    assert "127.0.0.1:6443: Connection refused" in await undone(host, "yurthub", "install", *wrong)
    assert await fingerprint(host, state=False) == installed
    assert await running_release(host) == "1.0"

    await host.link.cut()
    assert "kubelet was not checked" in await succeeds(host, host.bundle("1.2"), "install")
    assert "--force goes on" in await refused(host, "yurthub", "uninstall")
    await succeeds(host, host.bundle("1.3"), "install")
    assert [each[:3] for each in (await succeeds(host, "ls", "/opt/yurthub/releases")).split()] == ["1.2", "1.3"]
    await host.link.restore()
    assert "Would remove /var/lib/yurthub" in await succeeds(host, "yurthub", "uninstall", "--dry-run")
    await succeeds(host, "yurthub", "uninstall")


async def test_an_edit_in_place_that_does_not_work_is_undone_and_kept_aside(host):
    await succeeds(host, host.command, "install")
    config, rejected = host.machine.path(CONFIG), host.machine.path(f"{CONFIG}.rejected")
    working = config.read_text()
    await host.machine.write(CONFIG, edited := f"{working}server-addr: https://127.0.0.1:6443\n", "600")
    assert "Connection refused" in await undone(host, "yurthub", "install", "--timeout=10s")
    assert (config.read_text(), rejected.read_text()) == (working, edited)
    await succeeds(host, "yurthub", "doctor", "--checks=connection,hub")
    await succeeds(host, "yurthub", "uninstall")


async def test_an_upgrade_on_which_the_coordinator_does_not_start_is_undone(host):
    await succeeds(host, host.command, "install")
    script = f"""
        /opt/yurthub/bin/pool-coordinator certs init --out /etc/yurthub/pki --pool shop --node {host.name}
        echo OPTIONS=--pool shop --bind-address 127.0.0.1 > /etc/yurthub/coordinator.env
        cp /opt/yurthub/current/systemd/pool-coordinator.service /run/systemd/system
        systemctl start pool-coordinator
    """
    await succeeds(host, "sh", "-ec", script)
    broken = host.bundle("2.0", 'case "$1" in serve) echo "this coordinator is broken" >&2; exit 1;; esac')
    assert "pool-coordinator.service did not start" in await undone(host, broken, "install")
    await host.unit_is("pool-coordinator", "active")
    assert await running_release(host) == "1.0"
    await host.machine.systemctl("stop", "pool-coordinator")
    await succeeds(host, "rm", "-r", "/etc/yurthub/pki", "/etc/yurthub/coordinator.env")
    await succeeds(host, "yurthub", "uninstall")


async def test_a_cache_elsewhere_is_writable_and_a_forced_uninstall_can_keep_the_state(host):
    cache = "/var/lib/shop's 100% cache"
    await succeeds(host, "mkdir", cache)
    await succeeds(host, host.command, "install", "--disk-cache-path", cache)
    assert (await status(host))["problems"] == []
    assert "cache.db" in await succeeds(host, "ls", cache)
    await succeeds(host, "yurthub", "install", "--proxy-secure-port", 10269)
    assert "https://127.0.0.1:10269" in await succeeds(host, "yurthub", "doctor", "--checks", "kubelet,ports")
    await host.link.cut()
    await succeeds(host, "yurthub", "uninstall", "--force", "--keep-state")
    await host.link.restore()
    await succeeds(host, "test", "-e", "/var/lib/yurthub/pki/node.pem")
    await succeeds(host, "rm", "-r", "/var/lib/yurthub", cache)


async def test_a_forced_uninstall_under_a_stopped_kubelet_keeps_the_nodes_certificate(host):
    await succeeds(host, host.command, "install")
    await eventually(host.machine.path("/var/lib/yurthub/pki/node.pem").exists, "the hub's own certificate")
    await host.machine.systemctl("stop", "kubelet")
    assert "/var/lib/yurthub stays" in await succeeds(host, "yurthub", "uninstall", "--force")
    await succeeds(host, "test", "-e", "/var/lib/yurthub/pki/node.pem")
    await succeeds(host, "rm", "-r", "/var/lib/yurthub")


async def test_a_hub_that_was_set_up_by_hand_is_taken_over_and_comes_back(host):
    script = f"""
        mkdir /opt/yurthub/bin /etc/yurthub
        printf '#!/bin/sh\\nexec {host.command} "$@"\\n' > /opt/yurthub/bin/yurthub
        chmod +x /opt/yurthub/bin/yurthub
        printf '# ours\\nkubeconfig: {KUBELET_KUBECONFIG}\\n' > {CONFIG}
        grep -v socket /opt/product/systemd/yurthub.service > /etc/systemd/system/yurthub.service
        systemctl start yurthub
    """
    await succeeds(host, "sh", "-ec", script)
    by_hand = await fingerprint(host, state=False)
    await succeeds(host, host.command, "install")
    assert host.machine.path(CONFIG).read_text().startswith("# ours\n")
    assert (await status(host))["certificates"]["node"]["source"] == "kubelet"
    await succeeds(host, "yurthub", "uninstall")
    assert await fingerprint(host, state=False) == by_hand
    await host.machine.systemctl("stop", "yurthub")
    await succeeds(
        host, "rm", "-r", "/opt/yurthub/bin", "/etc/yurthub", "/var/lib/yurthub", "/etc/systemd/system/yurthub.service"
    )
    await host.machine.systemctl("daemon-reload")


async def test_a_node_behind_a_proxy_reboots_offline_and_leaves_after_kubelets_certificate_ran_out(site):
    host = await running_node(site, "proxied")
    password = "pa$s'w%41rd"
    await host.machine.write("/etc/tinyproxy.conf", "Port 3128\nListen 127.0.0.1\nLogLevel Info\n")
    proxy = "[Service]\nExecStart=/usr/bin/tinyproxy -d -c /etc/tinyproxy.conf\n[Install]\nWantedBy=multi-user.target\n"
    await host.machine.write("/etc/systemd/system/proxy.service", proxy)
    defaults = host.machine.path("/etc/default/kubelet").read_text()
    url = f"http://edge:{password}@127.0.0.1:3128"
    await host.machine.write("/etc/default/kubelet", f'{defaults}HTTPS_PROXY="{url}"\nNO_PROXY=a.invalid, b.invalid\n')
    # The environment's proxy is not for 127.0.0.1. This is the same address, which only the proxy can read.
    await host.write_kubeconfig(**{"server": f"https://127.1:{host.link.port}", "tls-server-name": "localhost"})
    await host.machine.systemctl("enable", "--now", "proxy")
    await host.machine.systemctl("restart", "kubelet")
    command = host.bundle("1.0")
    assert password not in await succeeds(host, command, "install", "--dry-run")
    await succeeds(host, command, "install")
    hub = await host.machine.show("yurthub", "MainPID")
    variables = (await host.run("cat", f"/proc/{hub}/environ")).checked().split("\0")
    assert {f"HTTPS_PROXY={url}", "NO_PROXY=a.invalid, b.invalid"} <= set(variables)
    assert f"pid={hub}," in (await host.run("ss", "-Htnp", "dport = 3128")).checked()

    async def settled():
        found = await status(host)
        return not found["cache"]["unsaved"] and host.machine.path("/var/lib/yurthub/pki/node.pem").exists()

    async def pod_runs():
        return (await host.run("ctr", "version")).code == 0 and any(
            each.running for each in await host.runtime.containers()
        )

    await eventually(settled, "the hub to have saved its cache and its own certificate")
    await host.link.cut()
    await host.power_off()
    await host.power_on()
    await eventually(pod_runs, "the pod to run again with no cloud", timeout=180)
    await host.link.restore()

    first = KUBELET_CERTIFICATE.replace("current", "first")
    await host.machine.write(first, expired_credential(site.cluster, host.name), "600")
    await succeeds(host, "yurthub", "uninstall")
    await start_pod(site.cluster, host, "after")
    await host.power_off()
