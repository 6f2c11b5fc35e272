# shellcheck shell=bash disable=SC2016 # single quotes hold the guests' scripts
# The steps of this folder's tests, after those of command.sh. They run only in the lab.

plain=(env XDG_RUNTIME_DIR=/srv/sockets setpriv --reuid=nobody --regid=nogroup --groups=users)
fast=(--kernel /opt/6.1-cloud/vmlinuz)

furnish() {
  install -d -o nobody /srv/bin /srv/outside /srv/sockets
  cp "$IN"/{peer,known-loop,probe} /srv/bin
  export PATH=/srv/bin:$PATH:/usr/sbin XDG_RUNTIME_DIR=/run
}

vm() { "${plain[@]}" pmcvm "$@"; }
dev() { vm exec dev -- "$@"; }
soon() { for _ in {1..1200}; do "$@" && return; sleep 0.1; done; echo "gave up on: $*" >&2; return 1; }
pid_of() { vm list | awk -v name="$1" '$1 == name {print $3}'; }
passts() { cat /proc/[0-9]*/stat 2>/dev/null | awk '$2 ~ /^\(passt/ && $3 != "Z" {print $1}'; }
has_no_passt() { [ -z "$(passts)" ]; }

# serve VM PORT: leaves the ID of its exec in $server.
serve() {
  : >/run/serving
  "${plain[@]}" pmcvm exec "$1" -- peer serve 0.0.0.0 "$2" >/run/serving 2>/run/serving.err &
  server=$!
  soon grep -q ready /run/serving
}

# exec.rs

the_session() {
  vm start dev --kernel /opt/6.12-cloud/vmlinuz --publish 8080:80 --rw . && serve dev 80 || return
  { wait_for counting; peer trips 127.0.0.1 8080 200; touch loaded; } &
  dev perf stat -a -x, -e instructions --log-fd 1 sh -c 'touch counting; until [ -e loaded ]; do sleep 1; done'
  wait $!
}

exact_counts() { dev perf stat -x, --log-fd 1 -e instructions:u,branches:u known-loop; }
against_the_meter() { METER=1 dev probe count mixed 10000 instructions:a branches:a cycles:a instructions:ua cycles:ua; }

idle() {
  # The last step's counters go back to the host only after half a second of the vCPU's running time.
  dev probe count spin 300000000 >/dev/null
  # The meter cannot tell another program from pmcvm. So passt, which wakes once a second, is
  # stopped, and the probe sleeps by itself: the vCPU could wake while a `sleep` was starting.
  kill -STOP "$(passts)"; sleep 5; METER=1 probe count sleep 60000; kill -CONT "$(passts)"
}

# No command ends until all have begun.
twenty_at_once() {
  local n ids=()
  mkdir -m 777 crowd
  for n in {1..20}; do
    seq "$n" 30000 | N=$n dev sh -c 'touch crowd/$N; until [ "$(ls crowd | wc -l)" = 20 ]; do sleep 1; done
      cat; echo error $N >&2; exit $N' >"/run/out$n" 2>"/run/err$n" &
    ids+=($!)
  done
  for n in {1..20}; do
    wait "${ids[n - 1]}"
    [ $? = "$n" ] && [ "$(<"/run/err$n")" = "error $n" ] && seq "$n" 30000 | cmp - "/run/out$n" && echo apart
  done
}

surroundings() (
  cd /srv/outside && umask 027 && NEW=value dev sh -c 'echo $NEW $(pwd) $(id -un) $(umask)'
  vm exec dev --user root -- id -u
  dev sudo true
  dev no-such-program
)

# Each version has the size of the one before, and follows it at once.
rebuilt() {
  local place program
  write() { printf '#!/bin/sh\necho %s\n' "$2" >"$1"; chmod 755 "$1"; }
  for place in /srv/work /srv/outside; do
    program=$place/build/program
    dev "$program" 2>/dev/null
    mkdir "$place/build"; write "$program" 1; dev "$program"
    write "$program" 2; dev "$program"
    rm "$program"; write "$program" 3; dev "$program"
    write "$program.new" 4; mv "$program.new" "$program"; dev "$program"
    rm -r "$place/build"; mkdir "$place/build"; write "$program" 5; dev "$program"
    # The old one is still running, and in the directory that is replaced.
    cp --remove-destination /bin/sleep "$program"
    "${plain[@]}" pmcvm exec dev -- sh -c "cd $place/build; echo; exec ./program 1000" >/run/sleeper &
    soon test -s /run/sleeper; sleep 1
    rm "$program"; write "$program" 6; dev "$program"
    rm -r "$place/build"; mkdir "$place/build"; write "$program" 7; dev "$program"
    kill $!; wait $!; rm /run/sleeper
    rm "$program"; dev ls "$place/build"
  done
}

written_on_both_sides() {
  echo first >/srv/outside/both; chown nobody /srv/outside/both
  dev sh -c 'cd /srv/outside; echo guest | tee both >made'
  echo second | tee /srv/outside/both >/srv/outside/made
  dev true 2>/dev/null
  dev cat /srv/outside/{both,made}
  dev sh -c 'cd /srv/outside; echo again | tee both >made' 2>/dev/null
}

paused_meanwhile() {
  echo 1 >grown; dev cat grown; vm pause dev; echo 2 >>grown; sleep 5; vm resume dev
  dev sh -c 'wc -l <grown; stat -c %s grown; [ "$(date +%s)" -ge "$0" ]' "$(date +%s)"
}

killed() {
  "${plain[@]}" pmcvm exec dev -- sh -c 'trap "" TERM HUP; setsid sleep 1001 & touch doomed; sleep 1002' &
  wait_for doomed && kill -KILL $!
  soon dev sh -c '! grep -qs "100[12]" /proc/[0-9]*/cmdline' && echo it has ended
  dev sh -c 'sleep 1003 >/dev/null 2>&1 &'
  dev sh -c 'grep -qs "100[3]" /proc/[0-9]*/cmdline' && echo a daemon stays
}

unread_output() {
  # shellcheck disable=SC2216 # it is meant to read nothing
  dev sh -c 'touch flooding; exec yes' | sleep 1000 &
  wait_for flooding; sleep 2
  dev echo not held up
  kill $!
}

root_gains_nothing() {
  install -d -m 755 /srv/work/roots; echo secret >/srv/work/roots/file; chmod 600 /srv/work/roots/file
  survey() { find /srv/work/roots /srv/outside -printf '%p %m %U %s %T@\n'; }
  local before; before=$(survey)
  vm exec dev --user root -- sh -c 'cat roots/file; for change in "echo x >roots/file" "touch roots/new" "rm roots/file" \
    "chmod 666 roots/file" "chown nobody roots/file" "mknod node c 1 1"; do (eval "$change") || echo refused; done
    touch /srv/outside/new mine; chown 0 mine; chmod u+s mine
    mount -t tmpfs none /mnt && echo root in the guest' 2>/dev/null
  [ "$before" = "$(survey)" ] && echo unchanged
  stat -c 'mine belongs to %U' mine
}

shut_down() {
  dev sh -c 'trap "echo last words >farewell; exit 3" TERM; touch listening; while :; do sleep 1; done' 2>/dev/null &
  local command=$!
  vm wait dev &
  wait_for listening && vm shutdown dev || return
  wait $!; echo "waited=$?"
  wait $command; echo "command=$?"
  wait "$server"; echo "server=$?"
  vm wait dev; echo "afterwards=$?"
  cat farewell; has_no_passt && dev true
}

another_root() {
  mkdir -p /srv/image/{bin,etc}
  cp /bin/busybox /srv/image/bin/; chroot /srv/image /bin/busybox --install -s /bin
  echo 'ada:x:70:70::/:/bin/sh' >/srv/image/etc/passwd
  ln -s /srv/outside /srv/image/absolute; ln -s ../outside /srv/image/relative
  (# shellcheck source=scripts/lib/common.sh
  source "$PROJECT/scripts/lib/common.sh"; copy_program "$(command -v perf)" /srv/image /bin/its-perf)
  cp /srv/bin/known-loop /srv/image/bin/
  vm start image "${fast[@]}" --root /srv/image --rw . --user root || return
  vm exec image -- sh -c 'echo top: $(ls /); echo srv: $(ls /srv); pwd; echo kept >from-image
    mkdir /run/raw; mount -t virtiofs root /run/raw
    for way in /absolute /relative /../outside /srv/work/../outside /run/raw/../outside /run/raw/relative /etc/hostname; do
      ls $way/. 2>/dev/null && echo "leak: $way"
    done
    its-perf stat -x, --log-fd 1 -e instructions:u,branches:u known-loop'
  vm exec image --user ada -- id -u
  cat from-image
}

mistakes() {
  vm run --root /etc/passwd -- true
  vm exec image --user nobody -- true
  vm run --initrd /etc/passwd --user root
  vm start image "${fast[@]}"
}

# The command ignores SIGTERM, and its write is only in the guest's cache.
stubborn() {
  truncate -s 1M disk.raw; chown nobody disk.raw
  vm run "${fast[@]}" --name mule --detach --rw . --disk disk.raw -- \
    sh -c 'trap "" TERM; exec 3<>/dev/vda; echo flushed >&3; touch stubborn; sleep 1000' &&
    wait_for stubborn && vm shutdown mule && head -n 1 disk.raw || return
  vm start mule --root /etc/passwd 2>/dev/null
  vm wait mule
}

ended_by_sigterm() {
  vm exec image -- sh -c 'touch waiting; sleep 1000' &
  wait_for waiting && kill "$(pid_of image)"
  wait $!; echo "command=$?"
  vm wait image
}

# network.rs

start_networked() {
  rm -f /etc/resolv.conf; echo 'nameserver 127.0.0.53' >/etc/resolv.conf
  ip address add 192.0.2.1/32 dev lo
  peer names 127.0.0.53 >/run/services &
  peer serve 0.0.0.0 7000 >>/run/services &
  ip -4 route
  vm start dev "${fast[@]}" --publish 8080:80 --publish 8081:80/udp --publish 192.0.2.1:8082:80 --publish 8083:81 && serve dev 80
}

bulk_up() { peer up 127.0.0.1 8080 100000000; }
bulk_down() { peer down 127.0.0.1 8080 100000000; }
datagram() { peer udp 127.0.0.1 8081; }
names() { dev getent ahostsv4 anything.example; }
outbound() { dev sh -c 'peer up 192.0.2.1 7000 1000000 && peer udp 192.0.2.1 7000'; }

server_speaks_first() {
  dev sh -c 'peer greet 0.0.0.0 81 >/dev/null 2>&1 &'
  soon dev grep -q ':0051 ' /proc/net/tcp || return
  for _ in {1..30}; do timeout 20 cat </dev/tcp/127.0.0.1/8083 & done | cat
}

addresses() {
  peer trips 192.0.2.1 8082 3
  peer trips 192.0.2.1 8080 3
  peer trips 127.0.0.1 8082 3
}

# The guest's kernel is made to send its packets for loopback addresses out of the card.
loopback() {
  vm exec dev --user root -- sh -c '
    echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet; ip address flush dev lo
    ip route add 127.0.0.0/8 via 10.0.2.2 src 10.0.2.15
    for address in 10.0.2.2 127.0.0.1 127.0.0.53; do
      timeout 3 peer trips $address 7000 1 || echo no tcp to $address
      peer udp $address 7000 || echo no udp to $address
    done'
}

port_in_use() { vm run "${fast[@]}" --publish 8080:80 -- true; }
udp_port_in_use() { vm run "${fast[@]}" --publish 8081:80/udp -- true; }
missing_passt() { "${plain[@]}" env PATH=/nowhere "$(command -v pmcvm)" run "${fast[@]}" --net user -- true; }

dead_passt() {
  kill -KILL "$(passts)"; soon has_no_passt; sleep 1
  dev echo it runs on && vm shutdown dev
}

off_by_default() { vm run "${fast[@]}" -- ls /sys/class/net; }

with_a_route() {
  ip route add default dev lo
  vm run --kernel /opt/6.12/vmlinuz --set virtio.transport=pci --net user -- peer down 192.0.2.1 7000 1000000 &&
    soon has_no_passt
}

killed_vm() { vm start dev "${fast[@]}" --net user && kill -KILL "$(pid_of dev)" && soon has_no_passt && vm wait dev; }

answers() { soon peer trips 127.0.0.1 "$1" 3 2>/dev/null >/dev/null && echo "$2 answers"; }

# $MOVER boots a guest with an init of its own.
moves() (
  eval "$MOVER --name a --detach --publish 8090:80" && answers 8090 started || exit
  pmcvm snapshot a /run/snap --stop && soon has_no_passt
  pmcvm restore /run/snap --detach && answers 8090 restored || exit
  peer trips 127.0.0.1 8090 1000000000 >/dev/null & old=$!
  pmcvm receive unix:/run/move.sock --log /run/moved </dev/null &
  soon test -S /run/move.sock && pmcvm migrate a unix:/run/move.sock && answers 8090 migrated || exit
  wait $old || echo the old connection is lost
  peer down 127.0.0.1 8090 1000000
  pmcvm stop a; wait $!
  pmcvm restore /run/snap --detach --publish 8091:80 && answers 8091 republished || exit
  pmcvm exec a -- true
  pmcvm shutdown a --timeout 3; echo "unheard=$?"
  peer udp 127.0.0.1 8090 2>/dev/null || answers 8091 still
  pmcvm stop a
)

# $PRESSER boots one that powers off when it reads an event from its button.
power_button() (
  eval "$PRESSER --name b --detach --log /run/b.log" && soon grep -q ready /run/b.log || exit
  pmcvm snapshot b /run/b.snap --stop && pmcvm restore /run/b.snap --detach && pmcvm shutdown b && pmcvm wait b
)

# disk.rs

boot_debian() {
  cp "$DISKS"/vmware/* .
  mkfifo /run/keys; exec 7<>/run/keys
  pmcvm run --disk debian.vmdk --name a --memory 384 --detach --publish 8080:80
}

shown() { grep -aq "$1" /run/screen; }

# It comes after the prompt, and so needs the recent output.
log_in() {
  soon sh -c 'timeout 1 pmcvm console a | grep -aq login:' || return
  pmcvm console a <&7 >/run/screen &
  local console=$!
  echo root >&7; soon shown 'root@' || return
  echo 'until ip=$(networkctl status | grep -o "10.0.2.15"); do sleep 1; done; echo "address: $ip"' >&7
  soon shown 'address: 10' || return
  echo 'systemd-socket-activate -l 80 --inetd -a sh -c "echo from \$(uname)" & echo unsynced >/note' >&7
  soon shown 'Listening on' || return
  printf '\001d' >&7; wait $console && cat /run/screen
}

published_port() { timeout 20 cat </dev/tcp/127.0.0.1/8080; }

power_off() {
  pmcvm shutdown a && pmcvm wait a && has_no_passt || return
  qemu-img convert --image-opts driver=raw,offset=$((1984 << 20)),file.driver=vmdk,file.file.filename=debian.vmdk root.ext4
  dumpe2fs -h root.ext4 | grep -E 'Filesystem (state|features)'
  debugfs -R 'cat /note' root.ext4 && e2fsck -fn root.ext4
}
