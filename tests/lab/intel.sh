# shellcheck shell=bash disable=SC2154 # run sets the variables
# The Intel hosts, on Bochs. Sourced by run.

case $cpu in
  skylake) model=corei7_skylake_x ;;
  icelake) model=corei7_icelake_u ;;
  sapphire-rapids) model=sapphire_rapids ;;
  alder-lake | arrow-lake) model=arrow_lake ;;
  *) die "there is no --cpu $cpu; choose zen, zen4, skylake, icelake, sapphire-rapids, alder-lake or arrow-lake" ;;
esac
[[ $cpus = [1-8] ]] || die "--cpu $cpu can have 1 to 8 CPUs, and not $cpus"
[ -z "${SIMPMU_IGNORE_SIDES:-}" ] || die "--cpu $cpu has no guest-only bit; leave out --ignore-guest-only or --cpu"

build_host() {
  "$root/tests/lab/build" --intel "$kernel"
  ((cpus == 1)) || "$root/tests/lab/build-bochs" --smp
}

boot_host() (
  local host=$cache/lab/intel-$kernel memory=2048 initrd_at=0x10000000 serve bochs=bochs topology=count=1
  # The quantum is the length of a trace.
  ((cpus == 1)) || bochs=bochs-smp topology="count=1:$cpus:1, quantum=32"
  cd "$scratch" || exit
  echo -n "$arguments idle=halt acpi=off noapic pci=conf1 i8042.nokbd i8042.noaux root_folder=/ job_folder=\"$out\"" >cmdline
  gcc -c -DENTRY="$(cat "$host/entry")" -DINITRD=$initrd_at -DINITRD_SIZE="$(stat -c %s "$host/initrd")" \
    -DMEMORY=$((memory << 20)) -DCPUS="$cpus" "$root/tests/lab/bochs/rom.S"
  objcopy -O binary -j .text rom.o rom
  head -c 512 /dev/zero >blank
  # Bochs dies at the exit of a guest with five-level paging, if the host has four.
  cat >bochsrc <<SETTINGS
display_library: nogui
cpu: model=$model, $topology, ips=1000000000, reset_on_triple_fault=0, ignore_bad_msrs=1, exclude_features="la57"
clock: sync=none, time0=utc
memory: guest=$memory, host=$memory
romimage: file=rom
vgaromimage: file=blank
vga: extension=none, update_freq=1, realtime=0
optramimage1: file="$host/kernel", address=0x1000000
optramimage2: file="$host/initrd", address=$initrd_at
pci: enabled=0
com1: enabled=1, mode=file, dev=/dev/fd/3
com2: enabled=1, mode=file, dev="$out/.console"
speaker: enabled=0
log: "$out/.bochs"
info: action=ignore
error: action=${BOCHS_ERRORS:-ignore}
panic: action=fatal
SETTINGS

  # Each server talks to Bochs alone, over a socket pair, and ends with it.
  serve=$(printf '%q ' exec /usr/sbin/diod -f -c /dev/null -r 0 -w 0 -t 1 -n -S -U "$(id -un)")
  export SIMPMU_MODEL=$cpu job_folder=$out
  export SIMSHARE_root="$serve -o ro -e / 3>&-" SIMSHARE_job="$serve -e \"\$job_folder\" 3>&-"
  # The host ends with a triple fault, of which Bochs complains.
  timeout --foreground -s KILL "$limit" "$cache/lab/$bochs/bochs" -q -f bochsrc 3>&1 </dev/null >"$out/.screen" 2>&1 | cat
)
