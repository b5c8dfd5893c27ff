include:
  - db/compose.yaml

x-locked: &locked
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  overridden:
    <<: *locked
    image: example/a
    user: "${RUN_AS:-1000}:1000"
    mem_limit: ${MEMORY}
    cpus: 0.5
    pids_limit: 10
    networks: [inside]
    volumes: ["/var/run/docker.sock:/engine", "data:/data"]
  reset:
    <<: *locked
    image: example/b
    cap_add: [SYS_ADMIN]
    privileged: ${PRIVILEGED-true}
    network_mode: service:overridden
    volumes_from: [overridden]
  extended:
    extends: {file: shared/base.yaml, service: middle}
    user: "500"
    cap_add: [net_bind_service]
    networks: {inside: , default: }
    environment: ["PRICE=$$5", "DB_PASSWORD=${NOT_SET:-made-up-default}"]

networks:
  inside:
    internal: ${INTERNAL:+true}
volumes:
  data:
    driver_opts: {type: none, o: bind, device: /etc}
