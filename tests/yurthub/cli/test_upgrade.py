"""What `yurthub upgrade` makes of each way in which an attempt can end. Installers and the link are stand-ins."""

import contextlib
import platform
from types import SimpleNamespace

import pytest

from poolapi import releases
from poolapi.releases import INSTALLED, INTERRUPTED, REFUSED, ROLLED_BACK, Claim
from yurthub.cli.install import layout, upgrade
from yurthub.cli.install.bundle import Bundle, write_manifest


class PowerCutError(BaseException):
    pass


@pytest.fixture
def node(tmp_path, monkeypatch):
    """`does` is the new installer, and `has_cloud` says whether the hub reaches the cloud."""
    node = SimpleNamespace(runs="earlier", has_cloud=lambda: True, does=lambda: "", attempts=0, installs=0)
    node.now, node.restarts = 0, lambda at: 0

    def sleep(seconds):
        node.now += seconds

    def install(bundle):
        if bundle.name == "earlier":
            node.runs = "earlier"
            return ""
        node.runs, node.installs = Bundle.read(bundle).name, node.installs + 1
        return node.does()

    def put(path, file):
        path.unlink(missing_ok=True)
        if file:
            path.symlink_to(file.link) if file.link else path.write_bytes(file.content)

    def boot():
        assert upgrade.run([]) == 0
        assert sorted(each.name for each in tmp_path.iterdir()) == ["outcome.json"]
        return read(releases.OUTCOME).last

    def send(content="", retry=""):
        node.attempts += 1
        releases.BUNDLE.mkdir()
        (releases.BUNDLE / "file").write_text("")
        write_manifest(releases.BUNDLE, "0.3.0", platform.machine())
        (releases.BUNDLE / "file").write_text(content)
        releases.REQUEST.write_text(str(Claim("till", "image", str(node.attempts), retry, 0)))
        return boot()

    read, node.send, node.boot = releases.read_outcome, send, boot
    for name in ("REQUEST", "BUNDLE", "OUTCOME"):
        monkeypatch.setattr(releases, name, tmp_path / getattr(releases, name).name)
    monkeypatch.setattr(releases, "read_outcome", lambda: read(releases.OUTCOME))
    monkeypatch.setattr(layout, "RELEASES", tmp_path / "releases")
    monkeypatch.setattr(upgrade.files, "put", put)
    monkeypatch.setattr(upgrade.suitability, "check_machine", lambda: None)
    monkeypatch.setattr(upgrade.units, "systemctl", lambda *_: "")
    own = {"_EARLIER": tmp_path / "earlier", "alone": contextlib.nullcontext, "_install": install}
    own |= {"time": SimpleNamespace(monotonic=lambda: node.now, sleep=sleep), "_last_words": lambda: ""}
    own |= {"_restarts": lambda: node.restarts(node.now)}
    for name, value in (own | {"_installed": lambda: node.runs}).items():
        monkeypatch.setattr(upgrade, name, value)
    monkeypatch.setattr(upgrade._Attempt, "_why_no_cloud", lambda self: "" if node.has_cloud() else "no cloud")
    monkeypatch.setattr(upgrade._Attempt, "_why_not_steady", lambda self: "")
    return node


def test_a_bundle_that_is_there_already_is_not_installed_again(node):
    assert ([node.send().state, node.send().state], node.installs) == ([INSTALLED] * 2, 1)


def test_a_damaged_bundle_is_refused(node):
    last = node.send("damaged")
    assert (last.state, "is not what the manifest says" in last.message, node.installs) == (REFUSED, True, 0)


def test_nothing_begins_without_the_cloud(node):
    node.has_cloud = lambda: False
    assert (node.send().state, node.installs) == (INTERRUPTED, 0)


def test_a_hub_that_does_not_reach_the_cloud_is_rolled_back_whatever_its_installer_says(node):
    node.has_cloud = lambda: node.runs == "earlier"
    assert (node.send().state, node.runs) == (INTERRUPTED, "earlier")
    last = node.send()
    assert (last.state, last.message, node.runs) == (ROLLED_BACK, "in the last of 2 tries, no cloud", "earlier")


def test_a_link_that_is_down_only_during_the_check_does_not_condemn_the_release(node):
    node.has_cloud = lambda: node.runs == "earlier" or node.installs > 1
    assert [node.send().state, node.send().state] == [INTERRUPTED, INSTALLED]


@pytest.mark.parametrize(
    ("restarts", "state"),
    [
        (lambda at: at // 200, ROLLED_BACK),
        (lambda at: 5 + at // 400, INSTALLED),
        (lambda at: 9 * (at > 900), INSTALLED),
    ],
    ids=["it keeps ending", "twice", "after its probation"],
)
def test_a_hub_that_keeps_ending_after_its_check_is_rolled_back(node, restarts, state):
    node.restarts = restarts
    assert (node.send().state, node.runs == "earlier") == (state, state == ROLLED_BACK)


def test_a_link_that_falls_is_not_the_fault_of_the_release_until_the_third_time(node):
    def cut():
        node.has_cloud = lambda: False
        return ""

    node.does, states = cut, []
    for retry in ("", "", "", "again"):
        node.has_cloud = lambda: True
        states.append(node.send(retry=retry).state)
    assert (states, node.runs) == ([INTERRUPTED, INTERRUPTED, ROLLED_BACK, INTERRUPTED], "earlier")


@pytest.mark.parametrize(("had_ended", "state"), [(False, INTERRUPTED), (True, INSTALLED)])
def test_after_a_power_cut_it_goes_on_at_the_next_boot(node, had_ended, state):
    def cut():
        node.runs = node.runs if had_ended else ""
        raise PowerCutError

    node.does = cut
    with pytest.raises(PowerCutError):
        node.send()
    assert (node.boot().state, node.runs == "earlier", node.installs) == (state, not had_ended, 1)
