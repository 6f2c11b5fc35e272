# shellcheck shell=bash disable=SC2154 # each step sets the phase
# The steps of profile.rs.

# Each profile reads these, which is slow in the lab.
cp /proc/kallsyms . && mount --bind kallsyms /proc/kallsyms

# The shell must not poll while the meter runs.
work() { echo >&7; sleep 3; eventually shows "$phase-done"; }

# suspended FLAGS...
suspended() {
  local profile
  pmcvm profile linux -e cycles --json "$@" &
  profile=$!
  sleep 1
  kill -STOP "$profile"
  work
  kill -CONT "$profile"
  kill "$profile"
  wait "$profile"
}

# peak_of SIZE: prints the most memory that a profile with this --max-size has taken.
peak_of() {
  local profile
  /usr/bin/time -f kib=%M -o peak pmcvm profile linux -F 10000 --max-size "$1" -o maze.folded >/dev/null &
  profile=$!
  sleep 1
  work
  wait "$profile" && cat peak
}
