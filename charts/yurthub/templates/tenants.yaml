{{- /* With no cluster to look into, as under `helm template`, every namespace is taken to exist. */ -}}
{{- $blind := not (lookup "v1" "Namespace" "" "kube-system") -}}
{{- range $group := uniq .Values.join.organizations }}
{{- $tenant := trimPrefix "openyurt:tenant:" $group }}
{{- if and $tenant (ne $tenant $group) (ne $tenant "kube-system") }}
{{- if or $blind (lookup "v1" "Namespace" "" $tenant) }}
---
# What a tenant's hubs put in place of kube-system's tokens. Kubernetes fills it in.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
{{ include "yurthub.metadata" (list $ "yurthub-tenant-token" $tenant) }}
  annotations:
    kubernetes.io/service-account.name: default
{{- $nodes := dict "kind" "Group" "apiGroup" "rbac.authorization.k8s.io" "name" $group }}
{{ include "yurthub.grant" (list $ "yurthub-tenant-token" $tenant $nodes) }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [yurthub-tenant-token], verbs: [get]}
{{- end }}
{{- end }}
{{- end }}
