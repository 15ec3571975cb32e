{{- $own := list . .Values.manager -}}
apiVersion: v1
kind: ServiceAccount
{{ include "yurthub.metadata" (list . "yurthub-manager" .Release.Namespace) }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "yurthub.metadata" (list . "yurthub-manager" .Release.Namespace) }}
spec:
  replicas: {{ .Values.manager.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: yurthub-manager}
  template:
    metadata:
      labels: {app.kubernetes.io/name: yurthub-manager}
    spec:
      serviceAccountName: yurthub-manager
      {{- include "yurthub.pod" $own | nindent 6 }}
      {{- include "yurthub.inCloud" "yurthub-manager" | nindent 6 }}
      containers:
        - name: manager
          command: [pool-coordinator, manager, --bind-address=$(POD_IP), --port={{ .Values.manager.port }}]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          {{- include "yurthub.container" $own | nindent 10 }}
          ports:
            - {name: management, containerPort: {{ .Values.manager.port }}}
          {{- include "yurthub.probes" . | nindent 10 }}
