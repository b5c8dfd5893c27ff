apiVersion: v1
kind: Service
metadata:
  {{- include "bulkhead.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "bulkhead.selector" . | nindent 4 }}
  ports:
    - name: api
      port: {{ .Values.service.port }}
      targetPort: api
      appProtocol: {{ include "bulkhead.scheme" . }}
---
# Names each pod, also one that is not ready, for whoever scrapes its metrics.
apiVersion: v1
kind: Service
metadata:
  {{- include "bulkhead.metadata" (list . "-pods") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "bulkhead.selector" . | nindent 4 }}
  ports:
    - name: api
      port: 8700
      targetPort: api
