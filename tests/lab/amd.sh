# shellcheck shell=bash disable=SC2154 # run sets the variables
# The AMD hosts, on QEMU. Sourced by run.

build_host() { "$root/tests/lab/build" "$kernel"; }

boot_host() {
  local clock=() model=EPYC,+svm,+npt,+nrip-save,+perfctr-core,check=off
  ((!exact)) || clock=(-icount 'shift=0,sleep=off')
  if [ "$cpu" = zen4 ]; then
    model+=,family=25,model=17,xlevel=0x80000022
    export SIMPMU_PERFMON_V2=1
  fi
  [ -z "${SIMPMU_ABSENT:-}" ] || model=${model/+perfctr-core/-perfctr-core}
  # Without an ioeventfd the processor's own thread serves the files: see qemu/hooks.ed.
  timeout --foreground "$limit" "$cache/lab/qemu/qemu-system-x86_64" -L /usr/share/seabios -L /usr/share/qemu \
    -accel tcg,thread=single "${clock[@]}" -cpu "$model" -smp "$cpus" -m 4096 -nodefaults -display none -no-reboot \
    -serial stdio -serial "file:$out/.console" \
    -kernel "$cache/kernels/$kernel/vmlinuz" -initrd "$cache/lab/amd-$kernel/initrd" -append "$arguments" \
    -global virtio-9p-pci.ioeventfd=off \
    -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap \
    -virtfs "local,path=$out,mount_tag=job,security_model=none" </dev/null 2> >(grep -v 'icount sleep' >&2)
}
