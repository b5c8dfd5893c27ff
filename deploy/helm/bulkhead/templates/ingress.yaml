{{- if .Values.ingress.enabled }}
{{- $ports := include "bulkhead.domain" . | splitList ":" | first | printf "*.%s" }}
{{- $hosts := list .Values.ingress.host $ports }}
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
      hosts: {{ toJson $hosts }}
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
