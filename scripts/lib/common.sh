# shellcheck shell=bash
# Shared by the project's scripts. Source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${PMCVM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pmcvm}
export root cache

say() { printf '%s\n' "$*" >&2; }
die() { say "${0##*/}: $*"; exit 1; }

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

is_debian_12() { grep -qx VERSION_CODENAME=bookworm /etc/os-release; }

# apt fails if another is running, and the tests install their packages side by side.
apt_get() {
  mkdir -p "$cache"
  (flock 7 && as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 "$@") 7>"$cache/apt.lock"
}

# Brings apt's lists up to date, once for each script that needs them.
update_package_lists() {
  [ -n "${package_lists_are_fresh:-}" ] || apt_get update >&2
  package_lists_are_fresh=1
}

# install_packages NAME...: installs those of these Debian packages that are missing.
install_packages() {
  local package missing=()
  command -v apt-get >/dev/null || die "this needs apt to install: $*"
  for package; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  say "Installing ${missing[*]}"
  update_package_lists
  apt_get install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Prints the address from which this machine takes Debian 12's packages.
debian_mirror() {
  is_debian_12 || die "this takes its packages from a Debian 12 host's mirror"
  update_package_lists
  # shellcheck disable=SC2016 # apt's own placeholders
  apt-get indextargets --format '$(CODENAME) $(REPO_URI)' | awk '$1 == "bookworm" && !n++ {print $2}'
}

# build_once DIR FUNCTION INPUT...: runs FUNCTION in an empty DIR, unless DIR was already built
# from the same input files. Callers that arrive meanwhile wait for it.
build_once() {
  local dir=$1 recipe=$2 stamp
  stamp=$(cat "${@:3}" | sha256sum)
  mkdir -p "${dir%/*}"
  (
    flock 9
    [ "$(cat "$dir/.stamp" 2>/dev/null)" != "$stamp" ] || exit 0
    rm -rf "$dir"
    mkdir "$dir"
    cd "$dir" || exit
    "$recipe"
    echo "$stamp" >"$dir/.stamp"
  ) 9>"$dir.lock"
}

# need PROGRAM PACKAGE: installs the Debian package unless the program is there already.
need() { command -v "$1" >/dev/null || install_packages "$2"; }

# copy_program FILE TREE PATH: puts a program at PATH in a guest's tree, with its shared libraries.
copy_program() {
  local library
  install -D "$1" "$2$3"
  for library in $(ldd "$1" 2>/dev/null | grep -o '/[^ ]*' || true); do
    install -D "$library" "$2$library"
  done
}

# pack_cpio TREE: writes the tree as an initramfs.
pack_cpio() { (cd "$1" && find . | LC_ALL=C sort | cpio -o -H newc -R 0:0 --quiet); }

build_pmcvm() {
  command -v cargo >/dev/null || PATH=$PATH:$HOME/.cargo/bin
  command -v cargo >/dev/null || die "this needs Rust 1.89 or later; install it with rustup"
  need cc build-essential
  (cd "$root" && cargo build --release --locked --target-dir target)
}
