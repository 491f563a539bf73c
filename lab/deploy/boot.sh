#!/bin/sh
# Becomes a host's systemd. It starts as process 1 of new namespaces, and sees none of the machine's devices.
set -eu
lower=$1 folder=$2 work=$3 name=$4
root=$folder/root

mount -t overlay -o "lowerdir=$lower,upperdir=$folder/upper,workdir=$folder/work" overlay "$root"
cd "$root"
# Podman's own overlays cannot lie on an overlay.
mkdir -p var/lib/containers
mount --bind "$folder/containers" var/lib/containers
mount --bind -o ro "$work" srv

mount -t proc proc proc
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs run
mount -t tmpfs -o mode=755 tmpfs dev
mkdir dev/net dev/pts dev/shm
for device in null zero full random urandom tty net/tun; do cp -a "/dev/$device" "dev/$device"; done
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx

pivot_root . .
umount --lazy .
cd /
mount --make-rshared /
hostname "$name"
exec env -i container=other /usr/lib/systemd/systemd
