"""Rule files as people get them wrong, for comparing `--strict` with a real apiserver."""

import copy
import json
import random
import re

_BARE = """
    true y No off 5 -3 1.10 010 0x1F 1e3 1_000 .5 .inf ~ null 1:30 2024-01-31 6.1.0 0b40 1e yess _1
    !!str§5 &a§5 '5' 0o17 08
"""
_SHAPES = [None, [], {}, "text", "Not A Name", "", ["text"], [None], {"a": "b"}, [{}]]
_TERMS = [
    {"feature": "kernel.version", "matchExpressions": {"major": {"op": "In", "value": ["6"]}}},
    {"feature": "kernel.version", "matchExpressions": {"full": {"op": "Ge", "value": ["6.1"], "type": "version"}}},
    {"feature": "kernel.loadedmodule", "matchName": {"op": "InRegexp", "value": ["^d"]}},
    {"feature": "pci.device"},
]
_PARTS = {
    "labels": {"example.com/a": "true"},
    "labelsTemplate": "b=c",
    "vars": {"d": "1"},
    "annotations": {"example.com/e": "f"},
    "extendedResources": {"example.com/g": "2"},
    "taints": [{"key": "example.com/h", "value": "i", "effect": "NoSchedule", "timeAdded": "2030-01-31T12:00:00Z"}],
}
_METADATA = {"labels": {"a": "b"}, "annotations": {"c": "d"}, "finalizers": ["example.com/e"], "namespace": "f"}


def _valid(chance):
    def some(parts):
        return {name: part for name, part in parts.items() if chance.random() < 0.5}

    matchers = {"matchFeatures": chance.sample(_TERMS, 2), "matchAny": [{"matchFeatures": chance.sample(_TERMS, 1)}]}
    spec = {"rules": [{"name": "a", **some(_PARTS | matchers)}]}
    about = {"apiVersion": "nfd.k8s-sigs.io/v1alpha1", "kind": "NodeFeatureRule"}
    return json.loads(json.dumps(about | {"metadata": {"name": "a", **some(_METADATA)}, "spec": spec}))


def _places(value):
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if key != "kind":
            yield value, key
        if isinstance(each, dict | list):
            yield from _places(each)


def _spoil(chance, found):
    holder, key = chance.choice(list(_places(found)))
    bare = f"<{chance.choice(_BARE.split())}>"
    way = chance.choice(["bare", "bare", "bare", "shape", "drop", "rename", "short"])
    if way == "drop":
        del holder[key]
    elif way == "rename" and isinstance(holder, dict):
        holder[chance.choice([f"{key}s", key.title(), bare])] = holder.pop(key)
    elif way == "short" and isinstance(holder[key], dict) and "value" in holder[key]:
        holder[key] = holder[key]["value"]
    else:
        holder[key] = bare if way == "bare" else copy.deepcopy(chance.choice(_SHAPES))


def rule_file(seed):
    """One NodeFeatureRule with up to two mistakes. It is YAML with JSON's brackets, so that any scalar can be bare."""
    chance = random.Random(seed)
    found = _valid(chance)
    for _ in range(chance.choice([0, 1, 1, 1, 2])):
        _spoil(chance, found)
    text = re.sub(r'"<(.*?)>"', lambda each: each[1].replace("§", " "), json.dumps(found, indent=1))
    return f"# a rule\n{text}\n"
