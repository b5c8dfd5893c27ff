# The pods keep the fleet's key and the tokens' hashes here. It names no data, so that an upgrade
# leaves theirs alone. Like the volumes, it outlasts the release.
apiVersion: v1
kind: Secret
metadata:
  {{- include "bulkhead.metadata" (list . "-state") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
type: Opaque
