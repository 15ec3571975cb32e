{{- $own := list . .Values.coordinator }}
{{- $coordinator := dict
  "replicas" (int .Values.coordinator.replicas)
  "port" (int .Values.coordinator.port)
  "container" (include "yurthub.container" $own | fromYaml)
  "pod" (include "yurthub.pod" $own | fromYaml) }}
{{- $settings := dict
  "namespace" .Release.Namespace
  "dummyAddresses" .Values.podsPort.addresses
  "kubernetesServiceNames" .Values.podsPort.kubernetesServiceNames
  "clusterDomain" .Values.podsPort.clusterDomain
  "organizations" .Values.join.organizations
  "recoveryWindow" (ternary (toString .Values.join.recoveryWindow) "0" (eq (include "yurthub.recovers" .) "true"))
  "trustOpenYurtLabel" .Values.pools.trustOpenYurtLabel
  "poolCertificateLifetime" .Values.pools.certificateLifetime
  "autonomy" .Values.autonomy.enabled
  "poolDuration" (toString .Values.autonomy.poolDuration)
  "siteLeases" .Values.pools.siteLeases
  "coordinator" $coordinator }}
# The manager and every hub follow this. It is in kube-system so that a hub needs no flag to find it.
apiVersion: v1
kind: ConfigMap
{{ include "yurthub.metadata" (list . "yurthub-settings" "kube-system") }}
data:
  settings.json: {{ toJson $settings | quote }}
---
# It has no rights. It owns what the manager makes for each pool, so that all of that goes with the release.
apiVersion: v1
kind: ServiceAccount
{{ include "yurthub.metadata" (list . "yurthub-coordinator" .Release.Namespace) }}
automountServiceAccountToken: false
