"""Service accounts with real tokens, and RBAC for them."""

from dataclasses import dataclass

RBAC = "/apis/rbac.authorization.k8s.io/v1"
READ_SLICES = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["get", "list", "watch"]}
EVERYTHING = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}


@dataclass(frozen=True)
class Account:
    user: str
    token: str

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self.token}"}


async def make_account(cluster, namespace, name, rule=None, *, only_in=None):
    accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
    await cluster.admin.write("POST", accounts, {"metadata": {"name": name}})
    issued = await cluster.admin.write("POST", f"{accounts}/{name}/token", {"spec": {}})
    account = Account(f"system:serviceaccount:{namespace}:{name}", issued["status"]["token"])
    if rule:
        await grant(cluster, account.user, rule, only_in=only_in)
    return account


def _probe(rule, namespace):
    names = rule.get("resourceNames", [""])
    attributes = {"verb": rule["verbs"][0], "group": rule["apiGroups"][0], "resource": rule["resources"][0]}
    return attributes | {"name": names[0], "namespace": namespace or ""}


async def grant(cluster, user, rule, *, only_in=None):
    """Returns a function that takes the grant back."""
    role = await cluster.admin.write(
        "POST", f"{RBAC}/clusterroles", {"metadata": {"generateName": "test-"}, "rules": [rule]}
    )
    name = role["metadata"]["name"]
    binding = {
        "metadata": {"name": name},
        "roleRef": {"kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "User", "name": user}],
    }
    bindings = f"{RBAC}/namespaces/{only_in}/rolebindings" if only_in else f"{RBAC}/clusterrolebindings"
    await cluster.admin.write("POST", bindings, binding)
    await cluster.wait_for_access(user, [], _probe(rule, only_in))

    async def revoke():
        await cluster.admin.write("DELETE", f"{bindings}/{name}")
        await cluster.wait_for_access(user, [], _probe(rule, only_in), allowed=False)

    return revoke
