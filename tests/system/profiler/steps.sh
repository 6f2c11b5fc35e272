# shellcheck shell=bash disable=SC2154 # the steps set the variables
# The steps of the tests that watch guests. They build on migration/helpers.sh.

cp "$IN/everywhere" /srv/
export XDG_CACHE_HOME=$PWD/cache
# The host's kernel takes the lab a quarter of a minute to list its symbols, and each profile asks.
cp /proc/kallsyms . && mount --bind kallsyms /proc/kallsyms

go_on() { echo >&7; }

# A profile shows in a VM as one more mapped perf event.
events_of() { grep -c perf_event "/proc/$1/maps"; }
has_events() { (($(events_of "$1") >= $2)); }

# in_background PID COMMAND...: starts a profile of that VM as a job, and waits until it samples.
in_background() {
  local before
  before=$(events_of "$1")
  "${@:2}" &
  eventually has_events "$1" $((before + 1))
}

# stat_in_background FILE ARGUMENTS...: starts a stat as a job, and waits until it has reported.
stat_in_background() {
  pmcvm stat "${@:2}" --json >"$1" &
  eventually test -s "$1"
}

# profile_spin PID FLAGS...: profiles the VM `spin` while its guest counts a loop.
profile_spin() {
  in_background "$1" pmcvm profile spin "${@:2}" >/dev/null
  go_on
  eventually shows instructions=
  kill $!
  wait $!
}

# watched_spin EVENT VM...: that guest under stat and a profile.
watched_spin() {
  local vm stat
  start "${@:2}" --name spin
  vm=$!
  stat_in_background "$1.stat" spin -I 20
  stat=$!
  profile_spin "$vm" -e "$1" -o "$1.folded" && kill "$stat" && wait "$stat" && cp "$1".{stat,folded} "$OUT" && finish
}

# weighed_spin NAME HERTZ VM...: the same guest under a profile alone, which is kept as stacks and as single samples.
weighed_spin() {
  start "${@:3}" --name spin
  profile_spin $! -e instructions -F "$2" -o "$1.folded" -o "$1.json.gz" &&
    finish && gunzip "$1.json.gz" && cp "$1".{folded,json} "$OUT"
}

# A watcher that is suspended or killed leaves the guest running, and makes way for the next.
unruly_watchers() {
  local profile
  in_background "$busy" pmcvm profile busy -F 5000
  profile=$!
  pmcvm profile busy -t 0.01
  echo "second=$?"
  kill -STOP "$profile"
  pmcvm pause busy && pmcvm resume busy && pmcvm stat busy -I 50 --count 1 --json >"$OUT/suspended.json"
  kill -KILL "$profile"
  wait "$profile"
  eventually pmcvm profile busy -t 0.01 >/dev/null
}

while_paused() {
  pmcvm pause busy && pmcvm stat busy -I 50 --count 2 --json >"$OUT/paused.json" &&
    pmcvm profile busy --idle -t 0.05 --json && pmcvm resume busy
}

# The watchers end when the VM moves away, and new ones can watch it where it has arrived.
while_moving() {
  local stat profile
  stat_in_background moving.json busy -I 10
  stat=$!
  in_background "$busy" pmcvm profile busy
  profile=$!
  sleep 0.25
  move busy >/dev/null && wait "$stat" && wait "$profile" &&
    pmcvm stat busy -I 50 --count 1 --json >"$OUT/moved.json" && pmcvm stop busy
}

# As a user who may open no perf event.
without_perf() (
  local user=(setpriv --reuid=nobody --regid=nogroup --clear-groups env -u XDG_RUNTIME_DIR)
  echo 3 >/proc/sys/kernel/perf_event_paranoid
  install bin/pmcvm "$IN/busy.script" /srv/ && install "$bare" /srv/bare
  "${user[@]}" /srv/pmcvm run --kernel /srv/bare --initrd /srv/busy.script --memory 32 \
    --set vpmc.enable=FALSE --name plain --detach >/dev/null || return
  "${user[@]}" /srv/pmcvm profile plain -D 0.1 -t 0.1 -F 1000 --json
  "${user[@]}" /srv/pmcvm stop plain
)

# phase NAME COMMAND...: watches a Linux guest's next phase, which ends when it prints NAME-done.
phase() {
  local watcher
  if [ "$2" = profile ]; then
    in_background "$linux" pmcvm "${@:2}"
  else
    stat_in_background "$1.lines" "${@:3}"
  fi
  watcher=$!
  go_on
  eventually shows "$1-done"
  kill "$watcher"
  wait "$watcher" && { [ "$2" = profile ] || cat "$1.lines"; }
}

# on_files KERNEL VERB ARGUMENTS...: runs a verb whose guest has the host's files.
on_files() { (cd /srv && pmcvm "$2" --kernel "$1" --timeout 300 "${@:3}"); }
