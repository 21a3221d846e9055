#!/usr/bin/env bash
# Runs the README's first two commands in a fresh clone, on a Debian 12 that has nothing but apt. It needs root.
# Usage: use_on_bare_debian.sh SOURCE_DIR. DEBIAN_MIRROR names another mirror.
set -euo pipefail
source_dir=$1
system=$(mktemp -d)
trap 'rm -rf --one-file-system "$system"' EXIT
chmod 755 "$system"

debootstrap --variant=minbase bookworm "$system" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >/dev/null
cp /etc/hosts "$system/etc"
git clone --quiet "$source_dir" "$system/root/backreel"

# The mounts end with their namespace.
# shellcheck disable=SC2016 # The inner shell expands it.
unshare --mount --fork --pid --mount-proc="$system/proc" bash -c '
  mount --rbind /dev "$1/dev"
  mount --rbind /sys "$1/sys"
  chroot "$1" env -i HOME=/root PATH=/usr/sbin:/usr/bin bash -c "cd ~/backreel && ./dev run && ./dev test"' - "$system"
