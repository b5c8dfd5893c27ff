# Values with every option of the chart switched on.
image:
  repository: registry.example.com:5000/team/bulkhead
  tag: "1.0"
  digest: sha256:0000000000000000000000000000000000000000000000000000000000000000
  pullSecrets: [registry]
policy: "\uFEFF[limits]\r\nmemory = \"1G\"\r\n\r\n[secrets.API_KEY]\r\nhosts = ['api.example.com']\r\n"
secrets: [keys]
env: [{name: TZ, value: UTC}]
server:
  domain: ports.example.net
  privatePorts: true
  maxSandboxes: 1000000
  drainSeconds: 300
  templates: {science: "python:3.13-slim"}
  prices: {cpu_second: 0.000014, gb_second: "0.0000045"}
  extraArgs: [--mcp-idle, 1h]
store: {url: "s3://bucket/prefix", region: eu-west-1, endpoint: "http://store.example.com:8333", secretName: store}
tls: {secretName: certificate}
persistence: {size: 1Ti, storageClass: fast}
resources: {limits: {cpu: 16, memory: 64Gi}}
runtimeClassName: bulkhead
kvm: {enabled: true}
gpu: {count: 2}
security:
  runAsUser: 0
  seccompProfile: {type: Localhost, localhostProfile: bulkhead.json}
  appArmorProfile: {type: Localhost, localhostProfile: bulkhead}
  seLinuxOptions: {type: container_engine_t}
service: {type: LoadBalancer, port: 443, annotations: {example.com/a: b}}
ingress: {enabled: true, className: any, host: api.example.com, tlsSecretName: edge, annotations: {example.com/a: b}}
networkPolicy:
  from: [{namespaceSelector: {matchLabels: {team: agents}}}]
  egress: [{to: [{ipBlock: {cidr: 192.0.2.0/24}}]}]
disruptionBudget: {maxUnavailable: 10%}
autoscaling:
  enabled: true
  extraMetrics: [{type: Pods, pods: {metric: {name: bulkhead_sandboxes}, target: {type: AverageValue, averageValue: "700"}}}]
serviceAccount: {annotations: {example.com/role: store}}
podAnnotations: {cgroup2-mount-hierarchy-rw.crio.io: "true"}
podLabels: {team: agents}
priorityClassName: high
nodeSelector: {pool: sandboxes}
tolerations: [{key: sandboxes, operator: Exists}]
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, preference: {matchExpressions: [{key: fast, operator: Exists}]}}]
topologySpreadConstraints:
  - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {team: agents}}}
extraVolumes: [{name: data, emptyDir: {}}]
extraVolumeMounts: [{name: data, mountPath: /data, readOnly: true}]
