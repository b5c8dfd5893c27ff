#!/bin/bash
# Serves cells to a stock Bash. Two descriptors are named, and each request is a script's path.
__requests=$1 __replies=$2 __interrupted=
set --

# With `extdebug`, a DEBUG trap that gives 2 returns from the function or the cell that it is in.
__unwind() {
  ((${#FUNCNAME[@]} < 2)) || return 2
}

while IFS= read -r -u "$__requests" __cell; do
  trap '__interrupted=130; shopt -s extdebug; trap __unwind DEBUG' INT
  builtin echo '"running"' >&"$__replies"
  # A cell is sourced, so that its variables stay.
  # shellcheck source=/dev/null
  builtin source "$__cell"
  __status=${__interrupted:-$?}
  trap : INT
  [ -z "$__interrupted" ] || { trap - DEBUG && shopt -u extdebug; }
  __interrupted=
  builtin printf '{"done":{"exit":{"code":%d,"reason":"exited"}}}\n' "$__status" >&"$__replies"
done
