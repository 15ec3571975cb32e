import json
import math

import pytest

from kubewire.client.kubeconfig import load_kubeconfig
from kubewire.errors import ConfigError

V1 = "client.authentication.k8s.io/v1"


def plugin_in(folder, script, **section):
    (folder / "plugin").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "plugin").chmod(0o755)
    document = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": "https://127.0.0.1:1"}}],
        "users": [{"name": "a", "user": {"exec": {"apiVersion": V1, "command": "./plugin"} | section}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(document))
    return load_kubeconfig(folder / "kubeconfig").plugin


def prints(version=V1, **status):
    return f"echo '{json.dumps({'apiVersion': version, 'kind': 'ExecCredential', 'status': status})}'"


async def test_it_gets_its_arguments_as_they_are_and_is_told_of_the_cluster(tmp_path):
    script = f'printf "%s|" "$@" "$REGION" "$KUBERNETES_EXEC_INFO" > {tmp_path}/seen; {prints(token="t0ken")}'
    settings = {"args": ["a b", "$(x)"], "env": [{"name": "REGION", "value": "1"}], "provideClusterInfo": True}
    issued = await plugin_in(tmp_path, script, **settings).run()
    assert (issued.token, issued.expires) == ("t0ken", math.inf)
    *words, told, _ = (tmp_path / "seen").read_text().split("|")
    assert words == ["a b", "$(x)", "1"]
    assert json.loads(told)["spec"] == {"interactive": False, "cluster": {"server": "https://127.0.0.1:1"}}
    assert "t0ken" not in repr(issued)


@pytest.mark.parametrize(
    ("script", "section", "cause"),
    [
        ("echo log in first >&2; exit 3", {}, "it exited with 3: log in first"),
        ("echo s3cret", {}, "did not print an ExecCredential"),
        (prints(token="s3cret", expirationTimestamp="soon"), {}, "did not print an ExecCredential"),
        (prints(token="s3cret and more"), {}, "neither a certificate nor a token"),
        (prints(), {}, "neither a certificate nor a token"),
        (prints(f"{V1}beta1", token="s3cret"), {}, f"did not answer in {V1}"),
        ("", {"command": "./other"}, "No such file"),
        ("", {"apiVersion": "v0"}, "exec: 'v0' is not one of"),
        ("", {"args": "one"}, "exec: Expected `array"),
        ("", {"interactiveMode": "Always"}, "no terminal"),
    ],
)
async def test_a_failure_is_named_without_what_the_plugin_printed(tmp_path, script, section, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        await plugin_in(tmp_path, script, **section).run()
    assert "s3cret" not in str(raised.value)
