import pytest

from nfd_agent.api.subscriptions import parse_selector

LABELS = {"gpu": "t4", "tier": "gold"}


def expression(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


def spec(*affinities, **more):
    return {"subscribers": [{"clusterAffinity": each} for each in affinities], **more}


@pytest.mark.parametrize(
    ("affinities", "reasons"),
    [
        ([{}], []),
        ([None], ["there is no clusterAffinity"]),
        ([], ["there are no subscribers"]),
        ([{"matchLabels": LABELS}], []),
        ([{"matchLabels": {"gpu": "a1", "fpga": "u"}}], ["gpu is 't4', not 'a1', it has no label fpga"]),
        ([expression("gpu", "In", "a1", "t4") | {"matchLabels": {"tier": "tin"}}], ["tier is 'gold', not 'tin'"]),
        ([expression("fpga", "NotIn", "u")], []),
        ([expression("gpu", "NotIn", "t4")], ["gpu is 't4', which is ruled out"]),
        ([expression("gpu", "DoesNotExist"), expression("gpu", "Exists")], []),
        (
            [None, expression("a", "Exists")],
            ["subscriber 1: there is no clusterAffinity", "subscriber 2: it has no label a"],
        ),
    ],
)
def test_affinities_select_or_say_why_not(affinities, reasons):
    assert list(parse_selector(spec(*affinities)).select(LABELS, ()).reasons) == reasons


@pytest.mark.parametrize(
    ("effect", "toleration", "selected"),
    [
        ("PreferNoSchedule", {"key": "other"}, True),
        ("NoSchedule", {"key": "other", "operator": "Exists"}, False),
        ("NoSchedule", {"key": "k", "value": "v"}, True),
        ("NoSchedule", {"key": "k"}, False),
        ("NoExecute", {"operator": "Exists"}, True),
        ("NoExecute", {"operator": "Exists", "effect": "NoSchedule"}, False),
    ],
)
def test_taints_must_be_tolerated(effect, toleration, selected):
    selector = parse_selector(spec({}, clusterTolerations=[toleration]))
    assert selector.select({}, ({"key": "k", "value": "v", "effect": effect},)).selected == selected


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (spec({"matchLabel": LABELS}), "did you mean matchLabels"),
        (spec(LABELS), "unknown field 'gpu'"),
        (spec(expression("a", "Gt", "1")), "not one of the operators"),
        (spec(expression("a", "In")), "In needs values"),
        (spec({"matchLabels": {"a": "b c"}}), "not a label value"),
        (spec({}, tolerations=[], clusterToleration=[]), "did you mean clusterTolerations"),
        ({}, "no spec.subscribers"),
    ],
)
def test_a_wrong_subscription_is_refused_rather_than_selecting_everything(wrong, cause):
    with pytest.raises(ValueError, match=cause):
        parse_selector(wrong)
