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
---
# For Prometheus. It is headless because each replica must be scraped: only the leader exports the fleet.
apiVersion: v1
kind: Service
{{ include "yurthub.metadata" (list . "yurthub-manager" .Release.Namespace) }}
    app.kubernetes.io/name: yurthub-manager
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: {{ .Values.manager.port | quote }}
    prometheus.io/path: /metrics
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: yurthub-manager}
  ports:
    - {name: metrics, port: {{ .Values.manager.port }}, targetPort: management}
