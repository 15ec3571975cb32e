{{- /* The settings of rollouts, as JSON. Without admission policies the rights for DaemonSets are too wide to give. */}}
{{- define "yurthub.rollouts" -}}
{{- $rollouts := .Values.rollouts | default dict }}
{{- $upgrades := .Values.upgrades | default dict }}
{{- $release := $upgrades.release | default "" }}
{{- if and $release (not (regexMatch "^[-A-Za-z0-9._:/\\[\\]]{1,300}@sha256:[0-9a-f]{64}$" $release)) }}
{{- fail (printf "upgrades.release: %q must be pinned by digest, as NAME@sha256:DIGEST, because a tag can come to mean other code than the canary has tried" $release) }}
{{- end }}
{{- if and $release (not $upgrades.enabled) }}
{{- fail "upgrades.release needs upgrades.enabled=true, which lets the manager run code as root on every node" }}
{{- end }}
{{- toJson (dict
  "daemonSets" (and (eq (toString $rollouts.enabled) "true") (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy"))
  "hubs" (eq (toString $upgrades.enabled) "true")
  "release" $release
  "soak" ($rollouts.soak | default "5m")
  "readyDeadline" ($rollouts.readyDeadline | default "10m")) }}
{{- end }}

{{- /*
A policy for the manager's requests, up to its further match conditions. It takes (list $ NAME RULE).

With a LABEL and an ACTION after those, it is checked against each DaemonSet of the pod's namespace, and ACTION is for a
namespace that has none. The apiserver looks for them before it asks who the caller is. So only the label keeps the
policy from refusing everybody's pods.

The one that allows outlasts the chart. Once the last policy with such parameters is gone, the apiserver stops watching
DaemonSets for policies until it restarts, and a chart that was installed again could pull for no new one.
*/}}
{{- define "yurthub.managerPolicy" -}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "yurthub.metadata" (list (first .) (index . 1) "") }}
  {{- if eq (last .) "Allow" }}
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
spec:
  policyName: {{ index . 1 }}
  validationActions: [Deny]
  {{- if gt (len .) 3 }}
  paramRef: {selector: {}, parameterNotFoundAction: {{ last . }}}
  matchResources:
    objectSelector: {matchExpressions: [{key: {{ index . 3 }}, operator: Exists}]}
    namespaceSelector:
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ quote (first .).Release.Namespace }}]}]
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "yurthub.metadata" (list (first .) (index . 1) "") }}
  {{- if eq (last .) "Allow" }}
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiVersions: [v1], {{ index . 2 }}}
  matchConditions:
    - name: the-manager
      expression: request.userInfo.username == "system:serviceaccount:{{ (first .).Release.Namespace }}:yurthub-manager"
{{- end }}

{{- $on := include "yurthub.rollouts" . | fromJson }}
{{- $manager := dict "kind" "ServiceAccount" "name" "yurthub-manager" "namespace" .Release.Namespace }}
{{- $elsewhere := printf "request.namespace != %q" .Release.Namespace }}
{{- if $on.hubs }}
{{ include "yurthub.grant" (list . "yurthub-manager-upgrades" .Release.Namespace $manager) }}
  # Such a pod leaves a program on its node, which systemd runs as root. No policy could narrow that.
  - {apiGroups: [""], resources: [pods], verbs: [create]}
{{- end }}
{{- if $on.daemonSets }}
{{ include "yurthub.grant" (list . "yurthub-manager-rollouts" "" $manager) }}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, list, watch]}
  # For two annotations. Through the status it cannot change a template.
  - {apiGroups: [apps], resources: [daemonsets/status], verbs: [patch]}
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [list, create, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}

{{- /* The policies stay while rollouts are off, so that the rights are never there without them. */}}
{{- if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" }}
{{ include "yurthub.managerPolicy" (list . "yurthub-manager-pulls" `apiGroups: [""], operations: [CREATE], resources: [pods]`) }}
    {{- if $on.hubs }}
    - {name: elsewhere, expression: {{ quote $elsewhere }}}
    {{- end }}
  validations:
    - message: the yurthub manager may create only pods that run nothing, and pull images
      reason: Forbidden
      expression: >-
        object.spec.?initContainers.orValue([]).size() == 0
        && object.spec.containers.all(each, each.?command.orValue([]) == ["/dev/null/pull-only"]
          && ["args", "env", "envFrom", "lifecycle", "livenessProbe", "readinessProbe", "startupProbe", "ports",
              "volumeDevices", "restartPolicy"].all(key, !(key in dyn(each)))
          && each.?volumeMounts.orValue([]).all(mount, mount.mountPath == "/mnt/" + mount.name)
          && each.?terminationMessagePath.orValue("/dev/termination-log") == "/dev/termination-log"
          && each.?securityContext.?allowPrivilegeEscalation.orValue(true) == false
          && each.?securityContext.?privileged.orValue(false) == false
          && each.?securityContext.?runAsNonRoot.orValue(true)
          && each.?securityContext.?capabilities.?add.orValue([]).size() == 0)
        && object.spec.restartPolicy == "Never"
        && object.spec.?securityContext.?runAsNonRoot.orValue(false)
    - message: a pod of the yurthub manager may have no token, no volume but images, and no priority of the system
      reason: Forbidden
      expression: >-
        object.spec.?automountServiceAccountToken.orValue(true) == false
        && object.spec.?volumes.orValue([]).all(each, "image" in dyn(each))
        && object.spec.?resourceClaims.orValue([]).size() == 0
        && !object.spec.?hostPID.orValue(false) && !object.spec.?hostIPC.orValue(false)
        && !object.spec.?priorityClassName.orValue("").startsWith("system-")
    # A node can read the Secrets that its pods name, and get their accounts' tokens. No policy can require that the
    # DaemonSet which a pull names exists, so only the namespace's consent keeps the manager from all of them.
    - messageExpression: >-
        "to let the yurthub manager pull with a service account or pull secrets, run: kubectl label namespace "
        + request.namespace + " yurthub.io/pull-secrets=allowed"
      reason: Forbidden
      expression: >-
        (object.spec.serviceAccountName == "default" && object.spec.?imagePullSecrets.orValue([]).size() == 0)
        || namespaceObject.metadata.?labels[?"yurthub.io/pull-secrets"].orValue("") == "allowed"
    - message: a pod of the yurthub manager must name its node, have the label yurthub.io/pull-for, and belong to a pod
      reason: Forbidden
      expression: >-
        object.spec.?nodeName.orValue("") != ""
        && "yurthub.io/pull-for" in object.metadata.?labels.orValue({})
        && object.metadata.?finalizers.orValue([]).size() == 0
        && object.metadata.?ownerReferences.orValue([]).exists(each, each.kind == "Pod" && each.?controller.orValue(false))
{{ include "yurthub.managerPolicy" (list . "yurthub-manager-deletions" `apiGroups: [""], operations: [DELETE], resources: [pods]`) }}
    - {name: elsewhere, expression: {{ quote $elsewhere }}}
  validations:
    - message: the yurthub manager may delete only the pods of DaemonSets, and those that pull images for them
      reason: Forbidden
      expression: >-
        oldObject.spec.containers.all(each, each.?command.orValue([]) == ["/dev/null/pull-only"])
        || ("pod-template-generation" in oldObject.metadata.?labels.orValue({})
          && oldObject.metadata.?ownerReferences.orValue([]).exists(each,
            each.apiVersion == "apps/v1" && each.kind == "DaemonSet" && each.?controller.orValue(false)))
{{ include "yurthub.managerPolicy" (list . "yurthub-manager-deletions-asked" `apiGroups: [""], operations: [DELETE], resources: [pods]` "pod-template-generation" "Allow") }}
  paramKind: {apiVersion: apps/v1, kind: DaemonSet}
  validations:
    - message: the yurthub manager may delete a DaemonSet's pod only if that asks for AdvancedRollingUpdate
      reason: Forbidden
      expression: >-
        !oldObject.metadata.?ownerReferences.orValue([]).exists(each, each.uid == params.metadata.uid)
        || (params.spec.updateStrategy.type == "OnDelete"
          && params.metadata.?annotations[?"apps.openyurt.io/update-strategy"].orValue("").lowerAscii() == "advancedrollingupdate")
{{ include "yurthub.managerPolicy" (list . "yurthub-manager-pulls-asked" `apiGroups: [""], operations: [CREATE], resources: [pods]` "yurthub.io/pull-for" "Deny") }}
  paramKind: {apiVersion: apps/v1, kind: DaemonSet}
  variables:
    - name: template
      expression: params.spec.template.spec
  validations:
    - message: the yurthub manager may pull only for a DaemonSet that asks for it, with its account and pull secrets
      reason: Forbidden
      expression: >-
        object.metadata.labels["yurthub.io/pull-for"] != params.metadata.uid
        || ("apps.openyurt.io/update-strategy" in params.metadata.?annotations.orValue({})
          && object.spec.serviceAccountName in ["default", string(variables.template.?serviceAccountName.orValue("default"))]
          && (!has(variables.template.imagePullSecrets)
            || object.spec.?imagePullSecrets.orValue([]).all(each, each in variables.template.imagePullSecrets)))
{{ include "yurthub.managerPolicy" (list . "yurthub-manager-marks" `apiGroups: [""], operations: [UPDATE], resources: [pods/status]`) }}
    - {name: elsewhere, expression: {{ quote $elsewhere }}}
  validations:
    - message: the yurthub manager may change only the conditions PodNeedUpgrade and PodImageReady of a pod's status
      reason: Forbidden
      expression: >-
        ["labels", "annotations", "finalizers"].all(key, object.metadata[?key] == oldObject.metadata[?key])
        && [[object, oldObject], [oldObject, object]].all(sides,
          sides[0].status.all(key, key == "conditions" || sides[1].status[?key] == sides[0].status[?key])
          && sides[0].status.?conditions.orValue([]).all(each,
            each.type in ["PodNeedUpgrade", "PodImageReady"] || each in sides[1].status.?conditions.orValue([])))
{{ include "yurthub.managerPolicy" (list . "yurthub-manager-records" `apiGroups: [apps], operations: [UPDATE], resources: [daemonsets/status]`) }}
  validations:
    - message: the yurthub manager may change only its own two annotations of a DaemonSet
      reason: Forbidden
      expression: >-
        object.status == oldObject.status
        && ["labels", "finalizers", "ownerReferences"].all(key, object.metadata[?key] == oldObject.metadata[?key])
        && [[object, oldObject], [oldObject, object]].all(sides,
          sides[0].metadata.?annotations.orValue({}).all(key, key in ["yurthub.io/rollout", "yurthub.io/rollout-record"]
            || sides[1].metadata.?annotations[?key] == sides[0].metadata.?annotations[?key]))
{{- /* Through a Deployment the manager could otherwise run code as root on nodes, with `upgrades` off. */}}
{{- $volumes := .Values.coordinator.extraVolumes | default list }}
{{- $paths := list }}
{{- range $volumes }}{{ with .hostPath }}{{ $paths = append $paths .path }}{{ end }}{{ end }}
{{- $kinds := list "secret" "emptyDir" "downwardAPI" }}
{{- range $volumes }}{{ $kinds = concat $kinds (without (keys .) "name" "hostPath") }}{{ end }}
{{ include "yurthub.managerPolicy" (list . "yurthub-manager-coordinators" `apiGroups: [apps], operations: [CREATE, UPDATE], resources: [deployments]`) }}
  variables:
    - name: pod
      expression: object.spec.template.spec
  validations:
    - message: the yurthub manager may run only pods that are not root, and have no privilege and no file of the node
      reason: Forbidden
      expression: >-
        variables.pod.?securityContext.?runAsNonRoot.orValue(false)
        && !variables.pod.?hostPID.orValue(false) && !variables.pod.?hostIPC.orValue(false)
        && variables.pod.?serviceAccountName.orValue("") == "yurthub-coordinator"
        && variables.pod.?volumes.orValue([]).all(each, {{ toJson $kinds }}.exists(kind, kind in dyn(each))
          || each.?hostPath.?path.orValue("-") in {{ toJson $paths }})
        && (variables.pod.containers + variables.pod.?initContainers.orValue([])).all(each,
          each.?securityContext.?allowPrivilegeEscalation.orValue(true) == false
          && each.?securityContext.?privileged.orValue(false) == false
          && each.?securityContext.?runAsNonRoot.orValue(true)
          && each.?securityContext.?capabilities.?add.orValue([]).size() == 0)
{{- end }}
