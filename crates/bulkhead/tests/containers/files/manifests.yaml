# An agent on a cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app: agent}
  template:
    metadata:
      labels: {app: agent}
    spec:
      hostPID: true
      securityContext:
        runAsUser: 2000
      initContainers:
      - name: setup
        image: example/setup
        securityContext: {runAsUser: 0, privileged: true}
      containers:
      - name: main  # the agent itself
        image: example/agent
        securityContext:
          capabilities:
            add: ["NET_ADMIN", "NET_BIND_SERVICE"]
        resources:
          requests: {memory: 3Gi}
        volumeMounts:
        - name: engine
          mountPath: /var/run/docker.sock
      volumes:
      - name: engine  # for builds
        hostPath:
          path: /var/run/docker.sock
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly}
spec:
  schedule: "0 3 * * *"
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: job
              image: example/job
              securityContext:
              resources: {}
