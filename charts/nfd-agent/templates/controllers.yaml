{{- /* `aggregate` and `sync-rules` differ only in their flags and in their rights over this cluster. */}}
{{- $parent := .Values.parent }}
{{- range $command, $values := dict "aggregate" .Values.aggregate "sync-rules" .Values.syncRules }}
{{- if $values.enabled }}
{{- $this := list $ $command }}
{{- $name := include "nfd-agent.name" $this }}
---
{{ include "nfd-agent.account" $this }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
rules:
  {{- if eq $command "aggregate" }}
  # `get` tells whether a control-plane node is schedulable, on a site without workers.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  {{- if $values.countFree }}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- end }}
  {{- else }}
  - {apiGroups: [nfd.k8s-sigs.io], resources: [nodefeaturerules], verbs: [list, watch, create, update, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
{{ include "nfd-agent.binds" (list $ $command "ClusterRole" $command) }}
{{- $elects := gt (int $values.replicas) 1 }}
{{- $roles := list }}
{{- if $elects }}
{{- $roles = append $roles (dict "for" "lease" "namespace" $.Release.Namespace) }}
{{- end }}
{{- if not $parent.kubeconfigSecret }}
{{- $roles = append $roles (dict "for" "secret" "namespace" $parent.secret.namespace) }}
{{- end }}
{{- range $roles }}
{{- $role := printf "%s-%s" $command .for }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "nfd-agent.metadata" (list $ $role) | nindent 2 }}
  namespace: {{ quote .namespace }}
rules:
  {{- if eq .for "lease" }}
  # RBAC cannot limit `create` to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ quote $name }}], verbs: [get, update]}
  {{- else }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote $parent.secret.name }}], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "nfd-agent.metadata" (list $ $role) | nindent 2 }}
  namespace: {{ quote .namespace }}
{{ include "nfd-agent.binds" (list $ $command "Role" $role) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
  namespace: {{ quote $.Release.Namespace }}
spec:
  replicas: {{ int $values.replicas }}
  {{- if not $elects }}
  strategy: {type: Recreate} # without a lease, two must not run at once
  {{- end }}
  selector:
    matchLabels:
      {{- include "nfd-agent.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "nfd-agent.selector" $this | nindent 8 }}
    spec:
      serviceAccountName: {{ quote $name }}
      securityContext: {runAsNonRoot: true, runAsUser: 65534, runAsGroup: 65534}
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      # Whoever runs the pod has its credential for the parent, so it needs a label that no node can give itself.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
              - matchExpressions:
                  - {key: node-restriction.kubernetes.io/cloud, operator: In, values: ["true"]}
                  - {key: node-restriction.kubernetes.io/nodepool, operator: DoesNotExist}
      containers:
        - {{ include "nfd-agent.container" (list $ $values) | indent 10 | trim }}
          args:
            - {{ $command }}
            - --bind-address=0.0.0.0
            - --serve-port=10280
            {{- if $parent.kubeconfigSecret }}
            - --parent-kubeconfig=/etc/nfd-agent/parent/kubeconfig
            - {{ printf "--cluster-id=%v" (required "parent.kubeconfigSecret needs parent.clusterId" $parent.clusterId) | quote }}
            - {{ printf "--namespace=%v" (required "parent.kubeconfigSecret needs parent.namespace" $parent.namespace) | quote }}
            {{- else }}
            - {{ printf "--parent-secret=%s/%s" $parent.secret.namespace $parent.secret.name | quote }}
            {{- end }}
            {{- if $elects }}
            - --leader-elect
            - --leader-elect-resource-namespace={{ $.Release.Namespace }}
            - --leader-elect-resource-name={{ $name }}
            {{- end }}
            {{- if eq $command "aggregate" }}
            - {{ printf "--labels-aggregate-threshold=%v" $values.threshold | quote }}
            - {{ printf "--removal-delay=%v" $values.removalDelay | quote }}
            {{- range $values.prefixes }}
            - {{ printf "--labels-aggregate-prefix=%s" . | quote }}
            {{- end }}
            {{- range $name, $selector := $values.sameNode }}
            {{- if not (kindIs "string" $selector) }}
            {{- fail (printf "aggregate.sameNode.%v must be a selector in one string, such as a=b,c" $name) }}
            {{- end }}
            - {{ printf "--same-node=%v:%s" $name $selector | quote }}
            {{- end }}
            {{- range $flag, $listed := dict "count-nodes" $values.countNodes "count-free" $values.countFree }}
            {{- with $listed }}
            - {{ printf "--%s=%s" $flag (join "," .) | quote }}
            {{- end }}
            {{- end }}
            {{- if hasKey $values "poolDuration" }}
            - {{ printf "--pool-duration=%v" $values.poolDuration | quote }}
            {{- end }}
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
      {{- with $parent.kubeconfigSecret }}
          volumeMounts:
            - {name: parent, mountPath: /etc/nfd-agent/parent, readOnly: true}
      volumes:
        - name: parent
          secret:
            secretName: {{ quote . }}
            items: [{key: {{ $command }}, path: kubeconfig}]
      {{- end }}
{{- end }}
{{- end }}
