apiVersion: v2
name: bulkhead
description: A fleet of servers that give AI agents sandboxes
type: application
version: 0.1.0
appVersion: 0.1.0
# The first release in which `hostUsers` and `procMount` need no feature gate.
kubeVersion: ">=1.33.0-0"
