#!/bin/bash
# Sends the signal $1 to the jobs of the shell $2, but for the process groups that follow.
signal=$1 shell=$2 spared=" ${*:3} "
read -r stat <"/proc/$shell/stat" || exit
read -r _ _ own _ <<<"${stat##*) }"
kill -INT -- "-$own"
for process in /proc/[0-9]*; do
  read -r stat <"$process/stat" || continue
  read -r _ parent group _ <<<"${stat##*) }"
  if [[ $parent != "$shell" || $spared == *" $group "* ]]; then
    continue
  elif [ "$group" = "$own" ]; then
    kill "-$signal" "${process#/proc/}"
  else
    kill "-$signal" -- "-$group"
  fi
done
