# shellcheck shell=bash disable=SC2154 # common.sh sets the variables
# Packages from other suites of Debian's archive. Source it after common.sh.

loader=ld-linux-x86-64.so.2

# The archive that serves this machine's own suite.
debian_mirror() {
  # shellcheck disable=SC2016 # apt expands these itself
  apt-get indextargets --format '$(CODENAME) $(REPO_URI)' | awk '$1 == "bookworm" && !n++ {print $2}'
}

# use_suites FOLDER TYPE SUITE...: fetches these suites' lists into FOLDER, for `from_suites`.
# TYPE is deb or deb-src. The machine's own apt settings stay as they are.
use_suites() {
  local mirror suite
  is_debian_12 || die "packages from Debian's archive can be fetched only on Debian 12"
  update_package_lists
  mkdir -p "$1/lists/partial" "$1/archives/partial"
  mirror=$(debian_mirror)
  for suite in "${@:3}"; do
    echo "$2 [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg target=Packages,Sources] $mirror $suite main"
  done >"$1/sources.list"
  from_suites "$1" apt-get -qq update >&2
}

# from_suites FOLDER PROGRAM ARGUMENT...: runs apt-get or apt-cache on those lists.
from_suites() {
  "$2" -o "Dir::Etc::sourcelist=$1/sources.list" -o Dir::Etc::sourceparts=- -o "Dir::State::Lists=$1/lists" \
    -o Dir::State::status=/dev/null -o "Dir::Cache=$1" -o APT::Sandbox::User=root "${@:3}"
}

# suites_of 5.10|latest: prints a folder for `from_suites` that has this kernel. It is renewed daily.
suites_of() {
  local names=(bullseye)
  [ "$1" = 5.10 ] || names=(stable stable-backports unstable experimental)
  # shellcheck disable=SC2317 # build_once calls it
  fetch_lists() { use_suites "$PWD" deb "${names[@]}"; }
  build_once "$cache/suites/$1" fetch_lists <(date +%F) >&2
  echo "$cache/suites/$1"
}

# newest_release FOLDER PACKAGE: its highest version there that is not a release candidate.
newest_release() {
  from_suites "$1" apt-cache madison "$2" | awk '$3 !~ /~rc/ && !n++ {print $3}'
}

# needs_of FOLDER PACKAGE=VERSION: the names of the packages that it depends on.
needs_of() {
  from_suites "$1" apt-cache depends --important "$2" | awk '$1 ~ /Depends:$/ {print $2}'
}

# unpack_program FOLDER PROGRAM PACKAGE=VERSION [PACKAGE...]: unpacks the packages into ./tree, and copies
# the first one's PROGRAM into ./lib, with its own suite's libraries and loader.
unpack_program() {
  local libraries file all=$PWD/tree/usr/lib/x86_64-linux-gnu
  say "Unpacking ${3/=/ }"
  mapfile -t libraries < <(needs_of "$1" "$3" | grep -E '^(lib|zlib)')
  mkdir partial lib
  from_suites "$1" apt-get -qq download "${@:3}"
  from_suites "$1" apt-get -qq -o "Dir::Cache::archives=$PWD" --download-only --no-install-recommends \
    install "${libraries[@]}" >&2
  for file in ./*.deb; do dpkg -x "$file" tree; done
  "$all/$loader" --library-path "$all" --list "tree/usr/bin/$2" | grep -o "$all/[^ ]*" | xargs cp -t lib
  cp "tree/usr/bin/$2" lib/
  rm -rf ./*.deb lock partial
}
