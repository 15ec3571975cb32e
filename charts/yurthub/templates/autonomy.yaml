{{- if .Values.autonomy.enabled }}
{{- $manager := dict "kind" "ServiceAccount" "name" "yurthub-manager" "namespace" .Release.Namespace -}}
{{ include "yurthub.grant" (list . "yurthub-manager-autonomy" "" $manager) }}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- /* Kubernetes keeps a Node's Events in this namespace. */}}
{{ include "yurthub.grant" (list . "yurthub-manager-events" "default" $manager) }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
{{- if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" }}
---
# Whoever may patch a pod can change its image. This narrows the right to what the manager does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "yurthub.metadata" (list . "yurthub-manager-autonomy" "") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: the-manager
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:yurthub-manager"
  validations:
    - message: the yurthub manager may change only a pod's tolerations
      expression: >-
        ["labels", "finalizers", "ownerReferences"].all(key, object.metadata[?key] == oldObject.metadata[?key])
        && [[object, oldObject], [oldObject, object]].all(sides,
          sides[0].spec.all(key, key == "tolerations" || sides[1].spec[?key] == sides[0].spec[?key])
          && sides[0].metadata.?annotations.orValue({}).all(key, key == "yurthub.io/own-tolerations"
            || sides[1].metadata.?annotations[?key] == sides[0].metadata.?annotations[?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "yurthub.metadata" (list . "yurthub-manager-autonomy" "") }}
spec:
  policyName: yurthub-manager-autonomy
  validationActions: [Deny]
---
# Whoever may patch a Node's status can change its addresses, or call it ready.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "yurthub.metadata" (list . "yurthub-manager-condition" "") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
    - name: the-manager
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:yurthub-manager"
  validations:
    - message: the yurthub manager may change only the condition SilentInPool of a Node's status
      expression: >-
        [[object, oldObject], [oldObject, object]].all(sides,
          sides[0].status.all(key, key == "conditions" || sides[1].status[?key] == sides[0].status[?key])
          && sides[0].status.?conditions.orValue([]).all(each,
            each.type == "SilentInPool" || each in sides[1].status.?conditions.orValue([])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "yurthub.metadata" (list . "yurthub-manager-condition" "") }}
spec:
  policyName: yurthub-manager-condition
  validationActions: [Deny]
{{- end }}
{{- end }}
