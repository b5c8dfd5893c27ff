# An agent, as people run it.
x-common: &common
  restart: unless-stopped
  cap_add:
    - SYS_PTRACE  # for the debugger

services:
  agent:
    <<: *common
    image: example/agent
    user: root  # it installs packages
    privileged: true
    pid: host
    security_opt: [seccomp=unconfined, "label=disable"]
    volumes:
      - ./work:/work
      - /var/run/docker.sock:/var/run/docker.sock:ro  # starts sandboxes
    environment:
      MODEL: small
      OPENAI_API_KEY: made-up-key-for-a-test

  # The second service.
  worker:
    image: example/worker
    tmpfs: /tmp
    deploy:
      resources:
        limits:
          memory: 1g
    command: |
      run --forever
