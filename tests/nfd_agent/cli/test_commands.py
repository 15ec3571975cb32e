"""The command, on files as people really save them."""

import codecs
import io
import json

import pytest

from kubewire.client.kubeconfig import load_service_account
from kubewire.errors import ConfigError
from kubewire.pki.authority import Authority
from lab.machines import write_tree
from nfd_agent.cli import main
from nfd_agent.cli.cluster_reports import read_subscription
from nfd_agent.rules.files import RuleFiles

FEATURES = """\
kind: NodeFeature
spec:
  features:
    attributes:
      app.info: {elements: {version: 1.10, fast: true, mode: 010}}
"""
CLEAN = """\
apiVersion: nfd.k8s-sigs.io/v1alpha1
kind: NodeFeatureRule
metadata:
  name: one
spec:
  rules:
    - name: versions
      labels:
        example.com/fast: "true"
        example.com/version: "1.10"
      labelsTemplate: |
        {{ range .app.info }}example.com/seen-{{ .Name }}={{ .Value }}
        {{ end }}
      matchFeatures:
        - feature: app.info
          matchExpressions:
            version: {op: In, value: ["1.10"]}
            fast: {op: In, value: ["true"]}
            mode: {op: In, value: ["010"]}
"""
NAMES = {"fast": "true", "version": "1.10", "seen-fast": "true", "seen-mode": "010", "seen-version": "1.10"}
LABELS = {f"example.com/{name}": value for name, value in NAMES.items()}
EMPTY_RULE = "kind: NodeFeatureRule\nmetadata: {name: two}\nspec: {rules: []}\n"
AS_JSON = '{\n\t"kind": "NodeFeatureRule",\n\t"spec": {"rules": [{"name": "a", "labels": {"example.com/v": 1.10}}]}\n}'
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 25))


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(
        "kubewire.runtime.logs.configure_logs", lambda *_: None
    )  # it would take over this process's logs

    def run(*arguments):
        code = main([str(each) for each in arguments])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def dry_run(command, tmp_path):
    def run(rules, *more):
        write_tree(tmp_path, {"rules.yaml": rules, "features.yaml": FEATURES})
        files = ("--rules", tmp_path / "rules.yaml", "--features", tmp_path / "features.yaml")
        return command("discover", "--dry-run", "-o", "json", *files, *more)

    return run


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace('"', ""),
        f"# a title\n---\n{EMPTY_RULE}---\n---\nkind: NodeFeatureGroup\n---\n{CLEAN}...\n",
        f"\ufeff{EMPTY_RULE}\ufeff---\n{CLEAN}",
        "kind: List\nitems:\n-\n" + "".join(f"  {line}\n" for line in CLEAN.splitlines()),
    ],
    ids=["clean", "bom", "crlf", "utf-16", "unquoted", "several-documents", "joined-with-cat", "list"],
)
def test_a_rule_file_gives_the_same_labels_however_it_was_saved(dry_run, saved):
    code, out, err = dry_run(saved)
    assert (code, json.loads(out)["labels"], err) == (0, LABELS, "")


def test_a_number_in_json_with_tabs_keeps_its_zero(dry_run):
    assert json.loads(dry_run(AS_JSON)[1])["labels"] == {"example.com/v": "1.10"}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.replace("  name: one", "\tname: one"), "line 4 is indented with a tab"),
        (CLEAN + CLEAN, "line 20: a key is given twice"),
        (CLEAN.replace("one", "caf\xe9").encode("latin-1"), "line 4: not UTF-8 text"),
        (CLEAN.replace("kind: NodeFeatureRule\n", ""), "document 1: it has no kind"),
        (CLEAN.replace("NodeFeatureRule", "NodeFeatureRules"), "expected NodeFeatureRule"),
        (f"{CLEAN}---\n{EMPTY_RULE.replace('Feature', 'Feture')}", "document 2: its kind is 'NodeFetureRule'"),
        (FEATURES, "holds no NodeFeatureRule, only 'NodeFeature'"),
        ("", "holds no NodeFeatureRule"),
        ("- name: a rule alone", "must be a mapping"),
        (ALIASES, "its aliases make it larger than the limit"),
        ("[" * 9999, "nested deeper than the limit"),
        ("#" * 2**21, "larger than the limit"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_file_that_cannot_be_read_ends_in_one_line_with_the_cause(dry_run, saved, cause):
    code, out, err = dry_run(saved)
    assert (code, out, err.count("\n"), "rules.yaml: " in err) == (2, "", 1, True)
    assert cause in err


def test_a_bad_rule_fails_the_run_only_if_it_is_strict_and_its_name_stays_text(dry_run):
    saved = CLEAN + '    - {name: "bad\\e[2J\\nline", matchFeature: []}\n'
    code, out, err = dry_run(saved)
    assert (code, json.loads(out)["labels"], err.count("\n")) == (0, LABELS, 1)
    code, out, err = dry_run(saved, "--strict", "-o", "text")
    assert (code, "bad\\x1b[2J\\nline" in out, "\x1b" in out + err) == (1, True, False)


def test_a_name_that_the_terminal_cannot_show_is_escaped(dry_run, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert dry_run(CLEAN.replace("versions", "caf\xe9"), "-o", "text")[0] == 0
    assert rb"one/caf\xe9" in terminal.buffer.getvalue()


def test_a_folder_follows_its_files_and_outlasts_their_faults(tmp_path):
    folder = write_tree(tmp_path / "rules", {"a.yaml": CLEAN, "b.yml": EMPTY_RULE, "notes.txt": "[", ".c.yaml": "["})
    files = RuleFiles([folder])

    def after_reload():
        return len(files.reload()), [each.name for each in files.objects]

    write_tree(folder, {"a.yaml": ""})
    assert after_reload() == (1, ["one", "two"])
    folder.rename(tmp_path / "away")
    assert after_reload() == (1, ["one", "two"])
    write_tree(folder, {"a.yaml": CLEAN})
    assert after_reload() == (0, ["one"])


def test_printed_features_can_be_read_back(command, dry_run, tmp_path):
    dry_run(CLEAN)
    _, printed, _ = command("discover", "--print-features", "--features", tmp_path / "features.yaml")
    write_tree(tmp_path, {"again.json": printed})
    assert json.loads(dry_run(CLEAN, "--features", tmp_path / "again.json")[1])["labels"] == LABELS


def test_one_of_several_subscriptions_must_be_chosen(tmp_path):
    documents = [f"kind: Subscription\nmetadata: {{name: {name}}}\nspec: {{subscribers: []}}\n" for name in "ab"]
    write_tree(tmp_path, {"both.yaml": "---\n".join(documents)})
    assert read_subscription(tmp_path / "both.yaml", "b")[0] == "b"
    with pytest.raises(ConfigError, match="with --name: 'a', 'b'"):
        read_subscription(tmp_path / "both.yaml", None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("aggregate --cluster-id a", "give either --parent-secret, or all of"),
        ("aggregate --parent-secret a/b --namespace c", "give either --parent-secret, or all of"),
        ("aggregate --parent-secret a/b", "--kubeconfig is required outside a pod"),
        ("aggregate --parent-secret a/../b", "is not a name"),
        ("aggregate --namespace a/b", "is not a namespace's name"),
        ("aggregate --labels-aggregate-threshold 80", "a share from 0 to 1"),
        ("aggregate --labels-aggregate-threshold nan", "a share from 0 to 1"),
        ("aggregate --labels-aggregate-prefix =any", "no label can begin with ''"),
        ("aggregate --labels-aggregate-prefix example.com/*", "no label can begin with"),
        ("aggregate --labels-aggregate-prefix ,", "it is empty"),
        ("aggregate --removal-delay 30", "is not a duration"),
        ("discover --dry-run --host-root /nonexistent", "is not a folder that holds proc"),
        ("discover --dry-run --rules /nonexistent", "No such file"),
        ("discover --dry-run --features a --host-root b", "cannot go with"),
        ("discover --dry-run --cluster-rules", "need --kubeconfig"),
        ("discover --dry-run --rule a", "did you mean --rules?"),
        ("match -f a", "--parent-kubeconfig"),
    ],
)
def test_a_wrong_flag_ends_in_one_line(command, arguments, cause):
    code, out, err = command(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_pods_service_account_stands_in_for_a_kubeconfig(tmp_path):
    write_tree(tmp_path, {"ca.crt": Authority.create("test").pem, "token": "abc\n"})
    found = load_service_account({"KUBERNETES_SERVICE_HOST": "::1", "KUBERNETES_SERVICE_PORT": "6443"}, tmp_path)
    assert (found.server, found.token, found.verify) == ("https://[::1]:6443", "abc", True)
