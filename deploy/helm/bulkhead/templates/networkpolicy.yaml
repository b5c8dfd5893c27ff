{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "bulkhead.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "bulkhead.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if .Values.networkPolicy.egress }}, Egress{{ end }}]
  ingress:
    - ports:
        - port: 8700
      {{- with .Values.networkPolicy.from }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports:
        - port: 8701
      from:
        - podSelector:
            matchLabels:
              {{- include "bulkhead.selector" . | nindent 14 }}
  {{- with .Values.networkPolicy.egress }}
  egress:
    - ports:
        - port: 8701
      to:
        - podSelector:
            matchLabels:
              {{- include "bulkhead.selector" $ | nindent 14 }}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
      to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kube-system
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
