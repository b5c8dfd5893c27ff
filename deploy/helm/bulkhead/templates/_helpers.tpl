{{/* A StatefulSet's name must leave room for the hash in its pods' labels. */}}
{{- define "bulkhead.name" -}}
{{- $usual := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- .Values.fullnameOverride | default $usual | replace "." "-" | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "bulkhead.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "bulkhead.labels" -}}
{{ include "bulkhead.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root context and what follows the fleet's name. */}}
{{- define "bulkhead.metadata" -}}
{{- $root := first . -}}
name: {{ print (include "bulkhead.name" $root) (last .) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "bulkhead.labels" $root | nindent 2 }}
{{- end }}

{{- define "bulkhead.scheme" -}}
{{ empty .Values.tls.secretName | ternary "http" "https" }}
{{- end }}

{{/* What `--domain` gets. Behind an Ingress, clients use the Ingress's port. */}}
{{- define "bulkhead.domain" -}}
{{- $ingress := .Values.ingress -}}
{{- $domain := .Values.server.domain | default ($ingress.enabled | ternary $ingress.host "") -}}
{{- if or (empty $domain) (contains ":" $domain) -}}
{{ $domain }}
{{- else if $ingress.enabled -}}
{{ $domain }}:{{ empty $ingress.tlsSecretName | ternary 80 443 }}
{{- else -}}
{{ $domain }}:{{ .Values.service.port }}
{{- end -}}
{{- end }}

{{- define "bulkhead.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- $limits := $resources.limits | default dict -}}
{{- if .Values.kvm.enabled }}{{ $_ := set $limits .Values.kvm.resource 1 }}{{ end -}}
{{- if .Values.gpu.count }}{{ $_ := set $limits .Values.gpu.resource (int .Values.gpu.count) }}{{ end -}}
{{- toYaml (set $resources "limits" $limits) -}}
{{- end }}
