#!/bin/sh
# usage: private_system.sh FOLDER HOSTNAME COMMAND...
# In new mount and UTS namespaces, lays FOLDER's files over the system's, so that the machine's stay untouched.
set -eu
folder=$1
hostname "$2"
shift 2
cd "$folder"
mkdir -p etc etc.work cache cache.work lib log run /run/libvirt
mount -t overlay -o "lowerdir=/etc,upperdir=$folder/etc,workdir=$folder/etc.work" overlay /etc
mount -t overlay -o "lowerdir=/var/cache,upperdir=$folder/cache,workdir=$folder/cache.work" overlay /var/cache
mount --bind lib /var/lib
mount --bind log /var/log
mount --bind run /run/libvirt
mount -t sysfs sysfs /sys
exec "$@"
