# shellcheck shell=bash disable=SC2016 # single quotes hold the guests' scripts
# The steps of stacks.rs. They build on steps.sh.

mkdir -p /srv/out
cp "$IN"/{layers,layers-rs,known-loop} /srv/
# The last job runs a copy that only the guest's memory has.
printf '%b\n' '.PHONY: all' 'all: 1 2 3 4 5 6 7 8 9 10 11 12 own' 'own:\n\t@cp layers /tmp/own; /tmp/own compute 300000' \
  '%:\n\t@./short all 50000' >/srv/Makefile
cp /srv/layers /srv/short

# whole_stacks NAME KERNEL: profiles both programs, and then many short ones.
whole_stacks() {
  local kind outputs=()
  for kind in folded svg json.gz pb.gz; do outputs+=(-o "out/$1.$kind"); done
  on_files "$2" profile --append pti=on -e cycles -F 8000 --json "${outputs[@]}" -- \
    sh -c 'grep -qw pti /proc/cpuinfo && ./layers all 1000000 && ./layers-rs 1000000 && make -sj4' &&
    cp /srv/out/"$1".* "$OUT"
}

# The steps below share the VM `dev`, which has little memory and a disk to swap to.
start_dev() {
  truncate -s 64M /srv/swap.raw
  (cd /srv && pmcvm start dev --kernel "$1" --append pti=on --memory 192 --disk swap.raw --rw out --rw /tmp \
    --freeze-mode guest --set vpmc.numGenCtrs=3) &&
    dev sh -c '/sbin/mkswap -q /dev/vda && /sbin/swapon /dev/vda'
  dev_pid=$(pmcvm list | awk '$1 == "dev" {print $3}')
}

dev() { (cd /srv && pmcvm exec dev -- "$@"); }

# The guest would throttle its slowest samples, which are those with the most stack to copy.
guests_own_perf() {
  dev sh -c 'echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent' || return
  dev perf record -q -e cycles:u -c 250007 -m 32M --call-graph dwarf --no-buildid --no-bpf-event -o out/perf.data \
    sh -c './layers all 1000000; ./layers-rs 1000000' && cp /srv/out/perf.data "$OUT"
}

# while_profiled COMMAND FLAGS...
while_profiled() {
  local profile
  in_background "$dev_pid" pmcvm profile dev -F 4000 "${@:2}"
  profile=$!
  dev sh -c "$1"
  kill "$profile"
  wait "$profile"
}

# As a user who may see neither the host's symbols nor its tracepoints would.
with_little_access() (
  umount /proc/kallsyms
  echo 2 >/proc/sys/kernel/kptr_restrict
  mount -t tmpfs hidden /sys/kernel/tracing
  while_profiled './layers all 100000' -e cycles --by process
  echo 0 >/proc/sys/kernel/kptr_restrict
  while_profiled './everywhere 0 0 40000 0 0' -e cycles -o symbols-only.folded >/dev/null 2>&1
  cp symbols-only.folded "$OUT"
  umount /sys/kernel/tracing
)

paging() {
  local guest stat
  : >console
  dev ./layers page <&7 >console &
  guest=$!
  eventually shows ready
  sleep 3
  stat_in_background paging.json dev -I 500
  stat=$!
  printf x >&7
  eventually shows paged
  kill "$stat"
  wait "$stat"
  printf x >&7
  wait "$guest" && cp paging.json "$OUT" && cat console
}

# No lab has an uncore, so one is made of the `msr` PMU, which can also count on a CPU.
host_events() (
  local devices=/sys/bus/event_source/devices
  mkdir devices
  ln -s "$(realpath $devices/cpu)" devices/cpu
  for pmu in msr uncore_clock_{0,1}; do mkdir "devices/$pmu" && cp -r $devices/msr/{type,events,format} "devices/$pmu"; done
  echo 0 | tee devices/uncore_clock_{0,1}/cpumask >/dev/null
  mount --bind devices $devices
  dev ./layers compute 15000000 &
  pmcvm stat dev -I 100 --count 3 --json -e msr/tsc/,uncore_clock/tsc/ -e instructions:G,task-clock >events.json
  pmcvm stat dev -I 10 --count 1 -e msr/tsc/,clock/event=0/
  umount $devices
  wait $! && cp events.json "$OUT"
)

# while_taxed FILE COMMAND...
while_taxed() {
  local tax status
  : >tax.err
  pmcvm tax dev --json -o "$1" 2>tax.err &
  tax=$!
  # It says so just before it opens its events.
  eventually grep -q measuring tax.err && sleep 0.2
  dev "${@:2}"
  kill "$tax"
  wait "$tax"
  status=$?
  cat tax.err >&2
  return $status
}

tax_of_dev() { while_taxed dev-tax.json ./everywhere 100000000 160000 40000 200000 0 && cp dev-tax.json "$OUT"; }

# The guest's counters come first, so its counts stay exact. Three are too many for either vendor's host.
tax_beside_perf() {
  while_taxed beside.json perf stat -x, --log-fd 1 -e instructions:u,branches:u,branch-misses:u ./known-loop
}
