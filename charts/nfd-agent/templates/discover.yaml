{{- $values := .Values.discover }}
{{- $this := list $ "discover" }}
{{- /* An upgrade with --reuse-values has no clusterFeatures. */}}
{{- $readsFeatures := and $values.nodesMayReadRules (dig "clusterFeatures" true $values) }}
{{- if $values.nodesMayReadRules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
rules:
  - {apiGroups: [nfd.k8s-sigs.io], resources: [nodefeaturerules], verbs: [list, watch]}
  {{- if $readsFeatures }}
  - {apiGroups: [nfd.k8s-sigs.io], resources: [nodefeatures], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "nfd-agent.name" $this | quote }}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
{{- end }}
{{- if $values.enabled }}
{{- with $values.workerConfig }}
{{- if not (kindIs "string" .) }}
{{- range $bus := list "pci" "usb" }}
{{- range get (get ($values.workerConfig.sources | default dict) $bus | default dict) "deviceClassWhitelist" | default list }}
{{- if not (kindIs "string" .) }}
{{- fail (printf "discover.workerConfig.sources.%s.deviceClassWhitelist: put each class in quotes; Helm reads 0200 as the number 128" $bus) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
  namespace: {{ quote $.Release.Namespace }}
data:
  nfd-worker.conf: {{ kindIs "string" . | ternary . (toYaml .) | toJson }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "nfd-agent.metadata" $this | nindent 2 }}
  namespace: {{ quote .Release.Namespace }}
spec:
  selector:
    matchLabels:
      {{- include "nfd-agent.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "nfd-agent.selector" $this | nindent 8 }}
    spec:
      {{- if $values.enableTaints }}
      serviceAccountName: {{ include "nfd-agent.name" (list $ "taints") | quote }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      securityContext: {runAsUser: 0} # to read kubelet's key; it has none of root's capabilities
      dnsPolicy: Default # with the node's /etc/hosts, so that the server in kubelet's kubeconfig resolves as for kubelet
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      containers:
        - {{ include "nfd-agent.container" (list $ $values) | indent 10 | trim }}
          args:
            - discover
            - --bind-address=0.0.0.0
            - --serve-port=10280
            - --node-name=$(NODE_NAME)
            - --host-root=/host
            - {{ printf "--kubeconfig=%s" $values.kubeconfig | quote }}
            - {{ printf "--interval=%v" $values.interval | quote }}
            {{- if $values.workerConfig }}
            - --worker-config=/etc/nfd-agent/worker/nfd-worker.conf
            {{- else }}
            - --builtin-labels={{ $values.builtinLabels }}
            {{- end }}
            {{- if not $readsFeatures }}
            - --cluster-features=false
            {{- end }}
            {{- if $values.publishFeatures }}
            - --publish-features={{ .Release.Namespace }}
            {{- end }}
            - --enable-taints={{ $values.enableTaints }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          volumeMounts:
            - {name: kubeconfig, mountPath: {{ quote $values.kubeconfig }}, readOnly: true}
            - {name: hosts, mountPath: /etc/hosts, readOnly: true}
            - {name: os-release, mountPath: /host/etc/os-release, readOnly: true}
            {{- if $values.workerConfig }}
            - {name: worker-config, mountPath: /etc/nfd-agent/worker, readOnly: true}
            {{- end }}
            {{- range $place, $folder := $values.credentialFolders }}
            - {name: credential-{{ $place }}, mountPath: {{ quote $folder }}, readOnly: true}
            {{- end }}
            {{- range $place, $folder := $values.hostFolders }}
            - {name: host-{{ $place }}, mountPath: {{ printf "/host%s" $folder | quote }}, readOnly: true}
            {{- end }}
      volumes:
        - name: kubeconfig
          hostPath: {path: {{ quote $values.kubeconfig }}, type: File}
        - name: hosts
          hostPath: {path: /etc/hosts, type: File}
        - name: os-release
          hostPath: {path: /etc/os-release, type: File}
        {{- if $values.workerConfig }}
        - name: worker-config
          configMap: {name: {{ include "nfd-agent.name" $this | quote }}}
        {{- end }}
        {{- range $place, $folder := $values.credentialFolders }}
        - name: credential-{{ $place }}
          hostPath: {path: {{ quote $folder }}, type: Directory}
        {{- end }}
        {{- range $place, $folder := $values.hostFolders }}
        - name: host-{{ $place }}
          hostPath: {path: {{ quote $folder }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
