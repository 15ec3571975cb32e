{{- if .Values.discover.publishFeatures }}
{{- $this := list $ "publish" }}
{{- $name := include "nfd-agent.name" $this }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
  namespace: {{ quote .Release.Namespace }}
rules:
  - {apiGroups: [nfd.k8s-sigs.io], resources: [nodefeatures], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
  namespace: {{ quote .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# RBAC cannot say "only the node's own object". With NFD's label for another node, an object would label that node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [nfd.k8s-sigs.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [nodefeatures]}
  matchConditions:
    - name: a-node-in-this-namespace
      expression: '"system:nodes" in request.userInfo.groups && request.namespace == {{ quote .Release.Namespace }}'
  validations:
    - message: a node may publish only its own features
      expression: request.userInfo.username == "system:node:" + object.metadata.name
    - message: a node's features must have the label nfd-agent.yurthub/published, and no other
      expression: >-
        [object, oldObject].all(each, each == null
          || each.metadata.?labels.orValue({}) == {"nfd-agent.yurthub/published": "true"})
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- end }}
