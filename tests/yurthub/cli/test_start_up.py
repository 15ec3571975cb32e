"""Flags, the configuration file and the kubeconfig: what they mean, and what a mistake in them says."""

import codecs
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import yaml
from cryptography import x509

from coordinator.certs import init_pool
from kubewire.client.kubeconfig import load_kubeconfig
from kubewire.pki.authority import Authority
from lab.processes import free_port, run
from yurthub.cli.main import daemon_parser
from yurthub.config import load_settings

KUBECONFIG = """\
apiVersion: v1
kind: Config
current-context: edge
contexts:
- name: edge
  context: {cluster: cloud, user: node}
clusters:
- name: cloud
  cluster:
    server: https://127.0.0.1:1
    certificate-authority: pki/ca/ca.crt
users:
- name: node
  user:
    client-certificate: pki/nodes/a/tls.crt
    client-key: pki/nodes/a/tls.key
"""
CONFIG = """\
# A comment.
kubeconfig: node.kubeconfig
node-name: 1.10
nodepool-name: no
leader-elect: false
server-addr:
  - https://one:6443/
  - two:6443
node-users: []
coordinator-grace-period: 1m30s
serve-port:
"""


def settings_of(*arguments):
    return load_settings(daemon_parser(), [str(each) for each in arguments])


def test_the_defaults():
    settings = settings_of("--kubeconfig", "k")
    assert (settings.proxy_port, settings.serve_port, settings.bind_proxy_address) == (10261, 10267, "127.0.0.1")
    assert (settings.root_dir, settings.disk_cache_path) == (Path("/var/lib/yurthub"), Path("/etc/kubernetes/cache"))
    assert (set(settings.node_users), settings.enable_coordinator, settings.leader_elect) == (
        {0, os.geteuid()},
        False,
        True,
    )
    assert settings_of("--kubeconfig", "k", "--root-dir", "/r").disk_cache_path == Path("/r/cache")


@pytest.mark.parametrize(("spelling", "value"), [("", True), ("=true", True), ("=false", False), ("=0", False)])
def test_booleans_are_written_as_in_go(spelling, value):
    assert settings_of(f"--leader-elect{spelling}", "--kubeconfig", "k").leader_elect is value


def test_words_can_be_in_any_case():
    settings = settings_of("--kubeconfig", "k", "--log-level", "INFO", "--lb-mode", "RR", "--working-mode", "Edge")
    assert (settings.log_level, settings.lb_mode, settings.working_mode) == ("info", "rr", "edge")


def test_a_list_flag_can_be_repeated():
    settings = settings_of("--kubeconfig", "k", "--server-addr", "a,b", "--server-addr", "c", "--node-users=")
    assert (settings.server_addr, settings.node_users) == (("https://a", "https://b", "https://c"), ())


SAVED_AS = {
    "plain": str.encode,
    "with a byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "with CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "as UTF-16": lambda text: text.encode("utf-16"),
    "between document marks": lambda text: f"---\n{text}---\n".encode(),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_the_file_keeps_text_as_written_and_flags_beat_it(tmp_path, how):
    (tmp_path / "config.yaml").write_bytes(SAVED_AS[how](CONFIG))
    settings = settings_of("--coordinator-grace-period=5s", "--config", tmp_path / "config.yaml")
    assert (settings.node_name, settings.nodepool_name, settings.leader_elect) == ("1.10", "no", False)
    assert (settings.kubeconfig, settings.node_users) == (tmp_path / "node.kubeconfig", ())
    assert settings.server_addr == ("https://one:6443", "https://two:6443")
    assert (settings.coordinator_grace_period, settings.serve_port) == (5, 10267)


@pytest.fixture
def folder(tmp_path):
    list(init_pool(tmp_path / "pki", "shop", [], ["a", "b"], timedelta(days=1)))
    (tmp_path / "kubeconfig").write_text(KUBECONFIG)
    certificate, key = Authority.create("old").issue(
        x509.Name.from_rfc4514_string("CN=a"), [], timedelta(hours=-1), serves=False
    )
    (tmp_path / "expired.pem").write_bytes(certificate + key)
    return tmp_path


def test_a_kubeconfig_can_be_json_indented_with_tabs(folder):
    (folder / "json").write_text(json.dumps(yaml.safe_load(KUBECONFIG), indent="\t"))
    assert load_kubeconfig(folder / "json") == load_kubeconfig(folder / "kubeconfig")


async def refusal(folder, *flags):
    ports = ("--serve-port", free_port(), "--proxy-port", free_port(), "--root-dir", folder, "--proxy-secure-port", 0)
    outcome = await run(sys.executable, "-m", "yurthub", *ports, *flags, cwd=folder, timeout=60)
    (line,) = outcome.err.splitlines()
    assert (outcome.code, outcome.out, "hunter2" in line) == (2, "", False)
    return line


PIN = "sha256:" + "0" * 64
POOL = "--kubeconfig kubeconfig --enable-coordinator --coordinator-server-addr 127.0.0.1:1"
POOL += " --nodepool-name shop --node-name a"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "one of --kubeconfig, --join-token, --join-token-file and --bootstrap-file is required"),
        ("--join-token abcdef.hunter2hunter2aa --server-addr a", "--discovery-token-ca-cert-hash is required to join"),
        (f"--join-token abcdef.hunter2hunter2aa --discovery-token-ca-cert-hash {PIN}", "--server-addr is required"),
        ("--join-token-file kubeconfig", "kubeconfig: a join token is 6 lower-case"),
        ("--discovery-token-ca-cert-hash abcdef.hunter2hunter2aa", "a CA's hash is sha256: and 64"),
        (f"--bootstrap-file kubeconfig --discovery-token-ca-cert-hash {PIN}", "which is not a --discovery-token-ca"),
        ("--kubeconfig kubeconfig --bootstrap-file kubeconfig", "with --kubeconfig the hub does not join"),
        ("--kubeconfig kubeconfig --bootstrap-mode kubeletcertificate --node-name b", "is for 'a', but this node is"),
        ("--certificate-lifetime 9m", "a lifetime from 10m"),
        ("--dummy-if-name a/b", "'a/b' is not an interface's name"),
        ("--dummy-if-ip 0.0.0.0", "not an address that an interface can have"),
        ("--kubeconfig absent", "absent: No such file or directory"),
        ("--kubeconfig pki", "pki: Is a directory"),
        ("--kubeconfig /dev/zero", "/dev/zero: larger than the limit"),
        ("--kubconfig=hunter2", "unknown flag --kubconfig (did you mean --kubeconfig?)"),
        ("--join-token hunter2", "--join-token: a join token is 6 lower-case"),
        ("--proxy-port 70000", "--proxy-port: '70000' is not a whole number from 1 to 65535"),
        ("--coordinator-grace-period 30", "--coordinator-grace-period: '30' is not a duration"),
        ("--leader-elect=maybe", "--leader-elect: 'maybe' is neither true nor false"),
        ("--server-addr http://cloud", "--server-addr: 'http://cloud' is not a URL such as https://"),
        ("--server-addr https://user:hunter2@cloud", "must not hold a user"),
        ("--node-users no-such-user", "this machine has no user 'no-such-user'"),
        ("--pool-scope-resources services", "is not GROUP/VERSION/RESOURCE"),
        ("--pool-scope-resources /v1/secrets", "Secrets cannot be pool-scope"),
        ("--kubeconfig kubeconfig --leader-elect-renew-deadline 20s", "--leader-elect-lease-duration must be longer"),
        ("--kubeconfig kubeconfig --enable-coordinator --coordinator-pki-dir pki", "--nodepool-name is required"),
        (
            f"{POOL} --coordinator-pki-dir pki/nodes/b",
            "pki/nodes/b/tls.crt: is for node b of pool shop, not for node a",
        ),
        (f"{POOL} --coordinator-pki-dir pki/nodes/a --nodepool-name other", "not for node a of pool other"),
        (
            f"{POOL} --coordinator-pki-dir pki/nodes/a --embed-coordinator :1 --embed-coordinator-pki-dir pki",
            "pki/ca.crt: No such",
        ),
    ],
)
async def test_a_wrong_flag_is_named_in_one_line(folder, flags, cause):
    assert cause in await refusal(folder, *flags.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nodename: a", "unknown setting 'nodename' (did you mean node-name?)"),
        ("proxy-port: 1\nproxy-port: 2", "line 2: a key is given twice"),
        ("proxy-port: [1]", "proxy-port must be one value"),
        ("proxy-port: many", "proxy-port: 'many' is not a whole number"),
        ('node-name: ""', "node-name: '' is not a name"),
        ("node-name:", "node-name has no value"),
        ("node-users:", "node-users has no value; write []"),
        ("pool-scope-resources: /v1/events", "pool-scope-resources: Events cannot be pool-scope"),
        ("a:\u00a0b\nc: d", "line 2: mapping values are not allowed here (line 1 has a no-break space"),
        ("- a list", "must be a YAML mapping"),
        ("a: 1\n---\nb: 2", "holds 2 YAML documents"),
        ("a:\n\tb: hunter2", "line 2: found character '\\t'"),
        ("a: " + "[" * 5000, "line 1: nested deeper than the limit of 32"),
    ],
    ids=lambda text: text[:20],
)
async def test_a_wrong_configuration_is_named_in_one_line(folder, text, cause):
    (folder / "config.yaml").write_text(text)
    assert (await refusal(folder, "--config", "config.yaml")).startswith(f"yurthub: config.yaml: {cause}")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (KUBECONFIG, "", "kubeconfig: is empty"),
        ("current-context: edge", "", "kubeconfig: has no current-context"),
        ("user: node}", "user: other}", "kubeconfig: has no users named 'other'"),
        ("https://", "http://", "kubeconfig: cluster 'cloud': server: 'http://127.0.0.1:1' is not a URL"),
        ("certificate-authority:", "certificate-authority-data:", "certificate-authority-data is not base64"),
        ("ca/ca.crt", "ca/ca.key", "pki/ca/ca.key: holds no valid PEM certificate"),
        ("a/tls.key", "a/tls.crt", "pki/nodes/a/tls.crt: holds no valid PEM private key"),
        ("a/tls.key", "b/tls.key", "pki/nodes/b/tls.key: is not the key of the certificate in pki/nodes/a/tls.crt"),
        (
            "pki/nodes/a/tls.crt\n    client-key: pki/nodes/a/tls.key",
            "expired.pem\n    client-key: expired.pem",
            "expired.pem: the certificate expired on",
        ),
        ("client-key:", "unknown:", "kubeconfig: user 'node': needs both"),
        ("client-key:", "as: admin\n    client-key:", "kubeconfig: user 'node': as is not supported"),
        ("client-key:", "token: hunter2 and more\n    client-key:", "the token holds a space"),
        ("client-key:", 'token: "hunter2\n    client-key:', "kubeconfig: line 18: found unexpected end"),
        ("client-key:", "tokenFile: absent\n    client-key:", "absent: No such file"),
        (
            "server:",
            "proxy-url: ftp://a:hunter2@proxy\n    server:",
            "kubeconfig: cluster 'cloud': proxy-url: not an http",
        ),
    ],
    ids=lambda text: text[:20],
)
async def test_a_wrong_kubeconfig_is_named_in_one_line(folder, old, new, cause):
    (folder / "kubeconfig").write_text(KUBECONFIG.replace(old, new))
    assert cause in await refusal(folder, "--kubeconfig", "kubeconfig")
