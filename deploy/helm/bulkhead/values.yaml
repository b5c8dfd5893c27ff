# docs/helm.md describes each value, and what a node must offer.

# The name of the fleet and of its objects. The default comes from the release's name.
fullnameOverride: ""
replicas: 3
# For a cluster whose pods have an IPv6 address first, or only.
ipv6: false

image:
  # Build it from the Containerfile, and push it where your nodes can pull it.
  repository: localhost/bulkhead
  # The default is the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The ceiling of every sandbox, as TOML: `--set-file policy=bulkhead.toml`.
policy: |
  version = 1
  profile = "agent"

# Secrets whose keys become the server's variables: the values of the policy's secrets.
secrets: []
env: []

server:
  # Sandboxes' ports get the names PORT-ID.DOMAIN. The default is the Ingress's host.
  domain: ""
  privatePorts: false
  maxSandboxes: 1000
  # The time that a stopping pod has to hand its sandboxes over.
  drainSeconds: 90
  # NAME: IMAGE. Each pod pulls them at its start.
  templates: {}
  # UNIT: PRICE
  prices: {}
  extraArgs: []

store:
  # s3://BUCKET[/PREFIX]. Without one, a sandbox stays with its pod's volume.
  url: ""
  region: ""
  # For a store other than Amazon's.
  endpoint: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave it out for web identity.
  secretName: ""

tls:
  # A Secret of type kubernetes.io/tls. With it the pods speak HTTPS.
  secretName: ""

persistence:
  enabled: true
  size: 100Gi
  storageClass: ""

resources:
  requests:
    cpu: "2"
    memory: 8Gi
  limits:
    memory: 8Gi

# A RuntimeClass whose containers can write to their own cgroup.
runtimeClassName: ""

kvm:
  enabled: false
  # The name under which a device plugin offers /dev/kvm.
  resource: devices.kubevirt.io/kvm

gpu:
  count: 0
  resource: nvidia.com/gpu

security:
  # Inside the pod's user namespace. crun gives the cgroup only to 0.
  runAsUser: 1000
  # The runtimes' default profiles forbid the namespaces and mounts that a sandbox is made of.
  seccompProfile:
    type: Unconfined
  appArmorProfile:
    type: Unconfined
  seLinuxOptions: {}

service:
  type: ClusterIP
  port: 8700
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  # A certificate for the host and for *.DOMAIN.
  tlsSecretName: ""
  annotations: {}

networkPolicy:
  enabled: true
  # Who may reach the API, as a NetworkPolicy's peers. Empty means anyone.
  from: []
  # Egress rules, besides those for the fleet and DNS. Empty leaves egress open.
  egress: []

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  enabled: false
  minReplicas: 3
  maxReplicas: 20
  # Percentages of the requests. 0 leaves one out.
  targetCPU: 70
  targetMemory: 70
  extraMetrics: []

serviceAccount:
  annotations: {}

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# The default spreads the pods over nodes where it can.
topologySpreadConstraints: []
extraVolumes: []
extraVolumeMounts: []
