services:
  bottom:
    image: example/c
    ipc: host
    cap_drop: [ALL]
    deploy: {resources: {limits: {memory: 64M, cpus: "2", pids: 5}}}
  middle:
    extends: bottom
    read_only: true
