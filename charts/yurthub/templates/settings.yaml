{{- $own := list . .Values.coordinator }}
{{- range .Values.pools.siteLeases }}
{{- $label := "[a-z0-9]([-a-z0-9]*[a-z0-9])?" }}
{{- if not (and (regexMatch (printf "^%s/(\\*|%s(\\.%s)*)$" $label $label $label) .) (regexMatch "^[^/]{1,63}/.{1,253}$" .)) }}
{{- fail (printf "pools.siteLeases: %q is not NAMESPACE/NAME or NAMESPACE/*" .) }}
{{- else if hasPrefix "kube-node-lease/" . }}
{{- fail "pools.siteLeases: the cloud would take every node for dead without its Lease in kube-node-lease" }}
{{- end }}
{{- end }}
{{- $etcd := deepCopy (.Values.coordinator.etcd | default dict) }}
{{- if and .Values.pools.siteLeases .Values.coordinator.replicas (not $etcd.image) }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- if hasKey (.metadata.labels | default dict) "node-role.kubernetes.io/control-plane" }}
{{- range dig "spec" "containers" list (lookup "v1" "Pod" "kube-system" (print "etcd-" .metadata.name)) }}
{{- $_ := set $etcd "image" ($etcd.image | default .image) }}
{{- end }}
{{- end }}
{{- end }}
{{- if not $etcd.image }}
{{- fail "pools.siteLeases needs etcd in each site, and this cluster shows no etcd pod whose image could be used: set coordinator.etcd.image" }}
{{- end }}
{{- end }}
{{- $coordinator := dict
  "etcd" $etcd
  "replicas" (int .Values.coordinator.replicas)
  "port" (int .Values.coordinator.port)
  "container" (include "yurthub.container" $own | fromYaml)
  "pod" (include "yurthub.pod" $own | fromYaml) }}
{{- $registries := dig "registries" list (.Values.images | default dict) | default list }}
{{- $ownRegistry := first (splitList "/" .Values.image.repository) }}
{{- if and $registries (contains "/" .Values.image.repository) (regexMatch "[.:]" $ownRegistry) }}
{{- /* First, so that an entry for the same host with a scheme wins. */}}
{{- $registries = prepend $registries $ownRegistry | uniq }}
{{- end }}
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
  "siteLeases" (.Values.pools.siteLeases | default list)
  "poolSettings" (.Values.pools.settings | default dict)
  "rollouts" (include "yurthub.rollouts" . | fromJson)
  "imageRegistries" $registries
  "coordinator" $coordinator }}
{{- if (.Values.tunnel).enabled }}
{{- $_ := set $settings "tunnel" (include "yurthub.tunnelSettings" . | fromJson) }}
{{- end }}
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
