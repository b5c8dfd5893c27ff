ln -s "$ROOT/target/test-node/node_modules" .
node() { NO_PROXY=127.0.0.1 "$ROOT/target/test-conda/bin/node" "$@"; }
