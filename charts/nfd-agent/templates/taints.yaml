{{- if .Values.discover.enableTaints }}
{{- $this := list $ "taints" }}
{{- $name := include "nfd-agent.name" $this }}
---
{{ include "nfd-agent.account" $this }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
{{ include "nfd-agent.binds" (list $ "taints" "ClusterRole" "taints") }}
---
# RBAC cannot say "only the taints, and only of the pod's own node". This does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: the-taints-account
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  variables:
    - name: old
      expression: oldObject.spec.?taints.orValue([])
    - name: new
      expression: object.spec.?taints.orValue([])
    - name: changed
      expression: variables.old.filter(t, !(t in variables.new)) + variables.new.filter(t, !(t in variables.old))
  validations:
    # A token that an admin made for the systemd unit may be bound to no node.
    - message: nfd-agent may taint only the node that its token is bound to
      expression: >-
        request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([object.metadata.name])
        == [object.metadata.name]
    - message: nfd-agent may not change Kubernetes' own taints
      expression: >-
        variables.changed.all(t, t.key.matches("(^|\\.)feature\\.node\\.kubernetes\\.io/")
        || !t.key.matches("(^|\\.)kubernetes\\.io/"))
    - message: nfd-agent's account for taints may change nothing else
      expression: >-
        object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && [[object, oldObject], [oldObject, object]].all(pair,
          pair[0].spec.all(key, key == "taints" || pair[1].spec[?key] == pair[0].spec[?key])
          && pair[0].metadata.?annotations.orValue({}).all(key, key == "nfd-agent.yurthub/owned"
            || pair[1].metadata.?annotations[?key] == pair[0].metadata.?annotations[?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- end }}
