apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "bulkhead.metadata" (list . "-policy") | nindent 2 }}
data:
  bulkhead.toml: {{ toJson .Values.policy }}
