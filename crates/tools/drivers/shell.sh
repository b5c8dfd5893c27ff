#!/bin/bash
# Sets up the `bash` tool's shell, which reads its script from a pipe. $__mark is set.
exec {__out}>&1
# Each job gets a process group, so that one can be stopped without those in the background.
set -m

# With `extdebug`, a DEBUG trap that gives 2 returns from a function or a sourced file, and one that
# gives 1 skips a command. Each command runs within a loop, which the trap leaves.
__unwind() {
  return 2
}
# shellcheck disable=SC2016
__abandon='if [[ ${FUNCNAME-}${BASH_SOURCE-} ]]; then __unwind
  elif [[ $BASH_COMMAND == __end* ]]; then trap - DEBUG; shopt -u extdebug
  else ! break 999; fi 2>/dev/null'

# Reads a command of $1 bytes.
__begin() {
  local LC_ALL=C IFS=
  builtin read -r -N "$1" __command
  trap 'shopt -s extdebug; trap "$__abandon" DEBUG' INT
}

# Says that the command has ended, and with what status, jobs and working folder.
__end() {
  local jobs=
  trap : INT
  set +e
  [ -z "${!:-}" ] || jobs=$(builtin jobs -p)
  builtin printf '\036%s%d %d %s:%s\0' "${__mark:?}" "$1" $$ "${jobs//$'\n'/ }" "${PWD:-}" >&"$__out"
}
