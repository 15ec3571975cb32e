"""Seeded query strings for lists and watches: mostly valid, some not."""

from urllib.parse import urlencode

from tests.support.objects import LABEL_KEYS, LABEL_VALUES, SERVICES

_SELECTOR_SCRAPS = [*"=!(),<> \t", "==", "!=", " in ", " notin ", "in", "app", "n", "7", "web", "a/b", "-", "/", "\\"]


class Queries:
    def __init__(self, rng, names, namespaces, *, by_service_spec=True):
        self.rng, self.names, self.namespaces, self.by_service_spec = rng, names, namespaces, by_service_spec

    def scraps(self):
        return "".join(self.rng.choices(_SELECTOR_SCRAPS, k=self.rng.randint(1, 7)))

    def label_selector(self):
        def requirement():
            key, value = self.rng.choice(LABEL_KEYS), self.rng.choice(LABEL_VALUES)
            values = ", ".join(self.rng.sample(LABEL_VALUES, self.rng.randint(0, 3)))
            forms = [key, f"!{key}", f"{key}={value}", f" {key} == {value} ", f"{key}!={value}", f"{key}>7", f"{key}<8"]
            return self.rng.choice([*forms, f"{key} in ({values})", f"{key} notin({values})"])

        return ",".join(requirement() for _ in range(self.rng.randint(1, 2)))

    def field_selector(self, resource):
        def term():
            fields = {"metadata.name": [*self.names, "no\\,such"], "metadata.namespace": [*self.namespaces, ""]}
            if resource == SERVICES and self.by_service_spec:
                fields |= {"spec.clusterIP": ["None", ""], "spec.type": ["ClusterIP", "LoadBalancer"]}
            field = self.rng.choice(list(fields))
            return field + self.rng.choice(["=", "==", "!="]) + self.rng.choice(fields[field])

        return ",".join(term() for _ in range(self.rng.randint(1, 2)))

    def selectors(self, resource):
        chosen = {}
        if self.rng.random() < 0.5:
            chosen["labelSelector"] = self.label_selector()
        if self.rng.random() < 0.4:
            chosen["fieldSelector"] = self.field_selector(resource)
        return chosen

    def valid_list(self, resource, versions, latest):
        """`versions` are those of earlier writes. "Not older than" has one right answer only for the `latest`."""
        version = self.rng.choice(versions)
        options = self.rng.choice(
            [
                {},
                {"limit": self.rng.randint(1, 4)},
                {"limit": -1},
                {"resourceVersion": version, "limit": self.rng.randint(1, 4)},
                {"resourceVersion": version, "resourceVersionMatch": "Exact"},
                {"resourceVersion": latest, "resourceVersionMatch": "NotOlderThan", "limit": 3} if latest else {},
                {"resourceVersion": latest or "", "timeout": "30s"},
            ]
        )
        selectors = self.selectors(resource)
        if "metadata.namespace=" in selectors.get("fieldSelector", ""):
            # Paging such a list, the apiserver gives its first page twice. That has a test of its own.
            options.pop("limit", None)
            if "resourceVersionMatch" not in options:
                options.pop("resourceVersion", None)
        return selectors | options

    def doubtful(self, resource):
        """Usually wrong. A watch among them ends within a second."""
        mistakes = [
            {"labelSelector": self.scraps()},
            {"labelSelector": self.scraps()},
            {"fieldSelector": "metadata.name" + self.scraps()},
            {"fieldSelector": "spec.nothing=1"},
            {"limit": self.rng.choice(["", "many", "1.5", "9" * 20, "+200"])},
            {"timeoutSeconds": "soon"},
            {"timeout": "soon"},
            {"resourceVersion": self.rng.choice(["abc", "-1", "1e3"])},
            {"resourceVersionMatch": self.rng.choice(["Exact", "NotOlderThan", "Newest"])},
            {"resourceVersionMatch": "Exact", "resourceVersion": "0"},
            {"sendInitialEvents": self.rng.choice(["true", "false"])},
            {"continue": self.rng.choice(["junk", "e30", "!!"])},
            {"watch": "true", "timeoutSeconds": 1, "sendInitialEvents": "true"},
            {"watch": "true", "timeoutSeconds": 1, "resourceVersionMatch": "NotOlderThan"},
        ]
        return self.selectors(resource) | self.rng.choice(mistakes)


def with_query(path, parameters):
    return f"{path}?{urlencode(parameters)}" if parameters else path
