# shellcheck shell=bash disable=SC2016 # single quotes hold the guests' scripts
# The steps of command.rs. They change the host, so they run only in the lab.

set_up() {
  # The lab's scratch folder is in /run, of which a guest sees little.
  install -d -o nobody /srv/work /srv/home
  cd /srv/work || return
  cp "$IN/app" .
  export HOME=/srv/home TMPDIR=/tmp LC_ALL=C
  echo 1 >/proc/sys/kernel/perf_event_paranoid
}

# add_kernel VERSION FOLDER: puts it where a plain user can read it.
add_kernel() { mkdir -p "/opt/$1" && mount --bind "$2" "/opt/$1"; }

as_user() { setpriv --reuid=nobody --regid=nogroup --groups=users "$@"; }

# As root, with the kernel that boots fastest.
quick() { HOME=/run pmcvm run --kernel /opt/6.1-cloud/vmlinuz "$@"; }

wait_for() { for _ in {1..3000}; do [ -e "$1" ] && return; sleep 0.1; done; return 1; }

install_by_cargo() {
  cp -r "$IN/cargo" /opt/
  PATH=/opt/cargo/bin:/usr/bin:/usr/sbin
  command -v pmcvm
}

install_by_package() {
  PATH=/usr/bin:/usr/sbin
  dpkg-deb --contents "$IN"/pmcvm_*.deb && dpkg --install "$IN"/pmcvm_*.deb && command -v pmcvm
}

report() {
  echo "perf.data belongs to $(stat -c %U perf.data)"
  as_user perf report --stdio --no-children -g none -q && rm perf.data
}

record_and_report() { as_user pmcvm run "$@" --rw . -- perf record -g ./app && report; }

at_paranoid_level() (
  trap 'echo 1 >/proc/sys/kernel/perf_event_paranoid' EXIT
  echo "$1" >/proc/sys/kernel/perf_event_paranoid
  as_user pmcvm run -- perf stat ./app
)

unreadable_kernel() {
  install -m 600 /dev/null /tmp/vmlinuz
  as_user pmcvm run --kernel /tmp/vmlinuz -- true
}

missing_module() {
  local release
  release=$(ls /opt/6.1-cloud/lib/modules)
  mkdir -p "/srv/bare/lib/modules/$release"
  cp /opt/6.1-cloud/vmlinuz /srv/bare/
  cp "/opt/6.1-cloud/lib/modules/$release"/modules.{builtin,order} "/srv/bare/lib/modules/$release"
  pmcvm run --kernel /srv/bare/vmlinuz -- true
}

# Like those of the RHEL family.
without_virtio_mmio() {
  cp -rs /opt/6.1-cloud /srv/pci-only
  cp --remove-destination /opt/6.1-cloud/vmlinuz /srv/pci-only/
  find /srv/pci-only -name 'virtio_mmio.ko*' -delete
  as_user pmcvm run --kernel /srv/pci-only/vmlinuz -- sh -c 'perf stat true && cat /proc/interrupts'
}

without_msi() {
  echo on the disk | dd of=pin.raw conv=sync status=none
  quick --set virtio.transport=pci --append pci=nomsi --disk pin.raw -- \
    sh -c 'head -n 1 /dev/vda; cat /proc/interrupts'
}

# The same script on the host and in a guest.
inheritance() (
  umask 027
  ulimit -Sn 777
  export ODD=$'two\nlines \xff=' EMPTY=
  script='printf "%s|" "$@" "$ODD" "${EMPTY-unset}" | od -c; pwd; id; umask; ulimit -n; hostname; cat
    echo to standard error >/dev/stderr; mkdir left; touch left/behind; exit 7'
  command=(sh -c "$script" name '' 'a  b' $'\xff\x01\n' '"$x" \ *' --rw --)
  echo input | as_user sh -c '"$@" 2>&1 >&3 | cat >/dev/null' - "${command[@]}" 3>&1 | cat >"$OUT/inheritance.expected"
  rm -r left
  echo input | as_user pmcvm run --kernel /opt/6.1-cloud/vmlinuz -- "${command[@]}"
  status=$?
  [ ! -e left ] && exit $status
)

confinement() (
  mkdir -p /srv/confined/{outside/directory,rw}
  cd /srv/confined || exit
  echo intact >outside/file
  ln -s ../outside rw/relative
  ln -s "$PWD/outside" rw/absolute
  survey() { find outside -printf '%p %m %U %s %n %T@\n' -type f -exec cat {} +; ls; }
  before=$(survey)
  quick --rw rw -- bash -c '
    mkdir /run/share /run/rw
    mount -t virtiofs -o ro root /run/share && mount -o remount,rw /run/share &&
      grep -q "/run/share virtiofs rw" /proc/mounts && echo remounted read-write
    refused=0 tried=0
    for change in "echo x >file" "touch new" "rm file" "mv file moved" "chmod 0 file" "chown 1 file" \
      "ln file twin" "rmdir directory"; do
      tried=$((tried + 1))
      (cd "/run/share$PWD/outside" && eval "$change") 2>&1 | grep -q Read-only && refused=$((refused + 1))
    done
    echo "refused by the server: $refused of $tried"
    echo "the share has no" $(for name in proc sys dev run; do [ -e /run/share/$name ] || echo $name; done)
    mount -t virtiofs rw0 /run/rw
    for way in outside rw/relative rw/absolute rw/../outside /run/rw/relative /run/rw/../outside; do
      echo x >$way/file; touch $way/new; ln $way/file rw/twin && echo x >>rw/twin
    done 2>/dev/null
    echo output reopened >/dev/stdout
    (set -e; cd rw; mkdir d; touch -d @1 d/a; chmod 600 d/a; chown 1 d/a; ln d/a d/b; ln -s a d/c; mv d/b d/e
      mkfifo d/f; fallocate -l 9 d/a; truncate -s 1 d/a; sync d d/a; stat -f . >/dev/null
      echo every change works: $(ls d) $(readlink d/c); rm -r d)
    echo written >rw/kept' || exit
  [ "$before" = "$(survey)" ] && echo outside is unchanged
  echo "kept: $(cat rw/kept)"
)

forwarded_signal() {
  HOME=/run pmcvm run --kernel /opt/6.1-cloud/vmlinuz --rw . -- \
    sh -c 'trap "echo got USR1; touch trapped" USR1; touch listening; while :; do sleep 1; done' &
  wait_for listening && kill -USR1 $! && wait_for trapped && kill $!
  wait $!
}

# Tries to save the VM, and then stops it under its command.
stopped_early() {
  quick --name early --rw . -- sh -c 'touch working; sleep 1000' &
  wait_for working && pmcvm snapshot early /run/early.snap
  pmcvm stop early
  wait $!
}

bulk_data() {
  # A prime length, so that lost or repeated buffers cannot line up again.
  head -c 1000003 /dev/urandom >/run/piece
  for _ in {1..100}; do cat /run/piece; done | head -c 100000000 >/run/sent
  # shellcheck disable=SC2002 # a pipe, not a file
  cat /run/sent | quick -- cat | cmp - /run/sent && echo "$(stat -c %s /run/sent) bytes are the same"
  rm /run/sent
}

closed_pipe() {
  quick -- yes | head -n 1
  return "${PIPESTATUS[0]}"
}

type_into_the_shell() {
  wait_for shell-began
  echo 'echo on $(tty) at $(stty size); touch small'
  wait_for small
  stty -F "$(cat host-terminal)" rows 50 cols 132
  echo 'until [ "$(stty size)" = "50 132" ]; do sleep 0.1; done; echo resized to $(stty size)'
  echo 'sh -c "touch asleep; exec sleep 1000"'
  wait_for asleep
  printf '\003'
  sleep 1
  echo 'echo interrupted with $?; exit 5'
  wait_for shell-ended
  printf 'to a file\n\004'
  wait_for all-done
}

shell_on_a_terminal() {
  echo 'touch shell-began' >/tmp/start-up
  type_into_the_shell | HOME=/run ENV=/tmp/start-up SHELL=/bin/sh script -qec '
    tty >host-terminal; stty rows 24 cols 80; modes=$(stty -g)
    pmcvm run --kernel /opt/6.1-cloud/vmlinuz --rw .; status=$?
    [ "$modes" = "$(stty -g)" ] && echo the terminal is restored
    touch shell-ended
    pmcvm run --kernel /opt/6.1-cloud/vmlinuz -- sh -c "[ -t 0 ] && [ -f /dev/stdout ] && cat" >typed
    echo "kept: from a terminal $(cat typed)"; touch all-done; exit $status' /dev/null
}
