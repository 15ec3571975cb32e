{{- /* In the parent. Each child gets two accounts, so that `sync-rules` holds no right to write. */}}
{{- range $child := .Values.children }}
{{- $namespace := required "each of children needs a namespace" $child.namespace }}
{{- range $command := ternary (list "aggregate" "sync-rules") (list "aggregate") (not (empty $child.syncRules)) }}
{{- $this := list $ $command }}
{{- $name := include "nfd-agent.name" $this }}
{{- $subject := dict "kind" "ServiceAccount" "name" $name "namespace" $namespace }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
  namespace: {{ quote $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
  namespace: {{ quote $namespace }}
rules:
  - {apiGroups: [clusters.clusternet.io], resources: [managedclusters], verbs: [list, watch]}
  {{- if eq $command "aggregate" }}
  - apiGroups: [clusters.clusternet.io]
    resources: [managedclusters]
    resourceNames: [{{ required "each of children needs a managedCluster" $child.managedCluster | quote }}]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
  namespace: {{ quote $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects: [{{ toJson $subject }}]
{{- end }}
{{- end }}
{{- $readers := list }}
{{- range .Values.children }}
{{- if .syncRules }}
{{- $name := include "nfd-agent.name" (list $ "sync-rules") }}
{{- $readers = append $readers (dict "kind" "ServiceAccount" "name" $name "namespace" .namespace) }}
{{- end }}
{{- end }}
{{- if $readers }}
{{- $this := list $ "read-feeds" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
rules:
  - {apiGroups: [apps.clusternet.io], resources: [subscriptions], verbs: [list, watch]}
  - {apiGroups: [nfd.k8s-sigs.io], resources: [nodefeaturerules], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "nfd-agent.name" $this | quote }}}
subjects: {{ toJson $readers }}
{{- end }}
