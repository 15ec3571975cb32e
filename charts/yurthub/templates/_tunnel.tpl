{{/*
The tunnel's CA, certificate and key, as in a Secret's data. They are made once, and later read from that Secret. The
CA's key is not kept, so it vouches for nothing else. The values hold the result, so that all templates get the same.
*/}}
{{- define "yurthub.tunnelFiles" -}}
{{- if not (hasKey .Values.tunnel "files") }}
{{- $name := .Values.tunnel.tlsSecret | default "yurthub-tunnel-tls" }}
{{- $files := dig "data" dict (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- if .Values.tunnel.tlsSecret }}
{{- $ca := .Values.tunnel.ca | b64enc | default (get $files "ca.crt") }}
{{- $files = dict "ca.crt" (required "tunnel.tlsSecret names no Secret with a ca.crt that Helm can read: set tunnel.ca" $ca) }}
{{- else if not (get $files "ca.crt") }}
{{- $ca := genCA "yurthub tunnel" 36500 }}
{{- $own := genSignedCert "yurthub-tunnel" nil (list "yurthub-tunnel") 36500 $ca }}
{{- $files = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
{{- $_ := set .Values.tunnel "files" $files }}
{{- end }}
{{- toJson .Values.tunnel.files }}
{{- end }}

{{/* What hubs and egress proxies are told of the tunnel. */}}
{{- define "yurthub.tunnelSettings" -}}
{{- $service := .Values.tunnel.service }}
{{- $port := .Values.tunnel.port | default (ternary $service.nodePort $service.port (eq $service.type "NodePort")) }}
{{- if and (not .Values.tunnel.host) (ne $service.type "NodePort") }}
{{- fail "tunnel.host must say where hubs reach the Service, unless its type is NodePort" }}
{{- end }}
{{- $ca := get (include "yurthub.tunnelFiles" . | fromJson) "ca.crt" | b64dec }}
{{- toJson (dict "host" .Values.tunnel.host "port" (int $port) "ca" $ca) }}
{{- end }}
