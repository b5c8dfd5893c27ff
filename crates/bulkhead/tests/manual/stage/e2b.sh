python3() { "$ROOT/target/test-venvs/e2b/bin/python" "$@"; }
export NO_PROXY=127.0.0.1
