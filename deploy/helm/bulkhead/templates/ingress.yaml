{{- if .Values.ingress.enabled }}
{{- /* With no host it takes every name, and clients reach ports only if there is a domain. */}}
{{- $hosts := list .Values.ingress.host }}
{{- with include "bulkhead.domain" . }}
{{- $hosts = splitList ":" . | first | printf "*.%s" | append $hosts }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "bulkhead.metadata" (list . "") | nindent 2 }}
  {{- with .Values.ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecretName }}
  tls:
    - secretName: {{ quote . }}
      hosts: {{ compact $hosts | toJson }}
  {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "bulkhead.name" $ | quote }}
                port:
                  name: api
    {{- end }}
{{- end }}
