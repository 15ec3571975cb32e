"""Statements, through the real client and server."""

import json

import pytest

from kubewire.errors import ApiError
from lab.processes import eventually
from poolapi.client import PoolClient
from poolapi.identity import PoolCredential
from poolapi.pod_reports import MOST_PODS, PodReport, PodState
from poolapi.protocol import MemberReport, PoolView, RelayStatus
from tests.coordinator.server import test_writer

pool, refused = test_writer.pool, test_writer.refused

POD = {"uid": "1", "namespace": "ns", "name": "web", "addresses": ["10.0.0.1"], "ready": True}
SAID = PodReport((PodState("1", "ns", "web", ("10.0.0.1",), True),))


async def put(client, body):
    return await client.call("PUT", "/pods", json.dumps(body).encode(), dict)


async def test_a_statement_is_that_of_the_certificates_node_and_is_sent_once(pool):
    await pool.b.report(MemberReport(3600))
    first = await pool.b.pod_reports()
    await put(pool.a, {"node": "b", "pods": [POD | {"node": "b"}]})
    news = await pool.b.pod_reports(first.tag, 2)
    assert (news.members, news.stated, news.statements) == (("b",), ("a",), {"a": SAID})
    assert (await pool.b.pod_reports(news.tag)).statements == {}
    for tag in ("", "another-1", news.tag + "²", news.tag + "9" * 5000):
        assert (await pool.b.pod_reports(tag)).statements == {"a": SAID}


async def test_names_are_sent_again_only_when_they_have_changed_or_the_full_tag_is_given(pool):
    await pool.a.report(MemberReport(3600))
    await pool.a.put_pod_report(SAID)
    first = await pool.b.pod_reports()
    await pool.a.report(MemberReport(3600, cloud_healthy=True))
    await pool.a.put_pod_report(PodReport())
    brief, whole = await pool.b.pod_reports(first.brief_tag), await pool.b.pod_reports(first.tag)
    assert (brief.members, brief.stated) == ((), ())
    assert brief.following(first) == whole
    assert (whole.members, whole.stated, whole.statements) == (("a",), ("a",), {"a": PodReport()})

    await pool.b.report(MemberReport(3600))
    joined = (await pool.b.pod_reports(brief.brief_tag)).following(whole)
    assert (joined.members, joined.stated) == (("a", "b"), ("a",))
    await pool.b.put_pod_report(SAID)
    await pool.a.leave()
    last = (await pool.b.pod_reports(joined.brief_tag)).following(joined)
    assert (last.members, last.stated, last.statements) == (("b",), ("a", "b"), {"b": SAID})


async def test_the_relays_are_sent_again_only_with_a_view_that_has_changed(pool):
    await pool.a.report(MemberReport(3600, relay=RelayStatus(port=1)))
    first = await pool.b.view()
    assert (await pool.b.call("GET", f"/view?after={first.tag}&brief=1", b"", PoolView)).relays is None
    assert await pool.b.view_after(first, 0) == await pool.b.view(first.tag) == first
    await pool.a.report(MemberReport(3600, relay=RelayStatus(port=2)))
    assert (await pool.b.view_after(first, 2)).relays == {"a": RelayStatus(port=2)}


async def test_news_of_many_pods_arrives_whole(pool):
    many = PodReport(tuple(PodState(str(number), "ns", "web") for number in range(MOST_PODS)))
    await pool.a.put_pod_report(many)
    assert (await pool.b.pod_reports()).statements == {"a": many}


async def test_statements_are_not_written_to_the_disk(pool):
    def files():
        return {path.name: path.read_bytes() for path in (pool.folder / "data").iterdir()}

    before = files()
    await pool.a.put_pod_report(SAID)
    tag = (await pool.a.pod_reports()).tag
    assert files() == before
    await pool.restart()
    assert (await pool.a.pod_reports(tag)).stated == ()


@pytest.mark.long
async def test_a_statement_lapses_unless_its_hub_keeps_asking(pool):
    for client in (pool.a, pool.b):
        await client.put_pod_report(SAID)

    async def only_b():
        return (await pool.b.pod_reports()).stated == ("b",)

    await eventually(only_b, "the statement to lapse")


async def test_only_a_node_makes_one(pool):
    client = PoolClient(pool.a.url, PoolCredential.load(pool.folder / "coordinator"))
    await refused(403, client.put_pod_report(SAID))
    await client.close()


async def test_a_bad_statement_is_refused_with_its_cause_and_the_last_one_stays(pool):
    await pool.a.put_pod_report(SAID)
    addresses = ("127.0.0.1", "0.0.0.0", "169.254.2.1", "::ffff:127.0.0.1", "fd00::1%eth0", "web", "10.0.0.1\n")
    bad = [({"pods": [POD | {"addresses": [each]}]}, "cannot be a pod's address") for each in addresses]
    bad += [({"pods": [POD] * (MOST_PODS + 1)}, str(MOST_PODS)), ({"pods": [POD | {"uid": ""}]}, "uid"), ([], "object")]
    for body, cause in bad:
        with pytest.raises(ApiError, match=cause) as refusal:
            await put(pool.a, body)
        assert refusal.value.code == 400
    assert (await pool.b.pod_reports()).statements == {"a": SAID}
