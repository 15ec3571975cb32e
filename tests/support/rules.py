"""NodeFeatureRules in few words."""

from lab.fleet import custom_object
from nfd_agent.api.resources import RULES


def op(name, *values, **more):
    return {"op": name, **({"value": list(values)} if values else {}), **more}


def term(feature, **expressions):
    return {"feature": feature, "matchExpressions": expressions}


def rule(*terms, name="rule", **fields):
    return {"name": name, **({"matchFeatures": list(terms)} if terms else {}), **fields}


def rule_object(name, *rules):
    return custom_object(RULES, name, {"rules": list(rules)})
