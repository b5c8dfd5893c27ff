printf 'services:\n  agent:\n    image: my/agent\n    user: root\n' >compose.yaml
