services:
  overridden:
    read_only: false
    volumes: ["./work:/engine"]
  reset:
    cap_add: !reset []
    security_opt: !override ["apparmor=unconfined"]
