# Sourced by init.sh, with the VM's root at /new.

# Hide what makes the lab machine itself: its services, disks, network set-up and cloud.
for folder in etc/systemd/system etc/systemd/network etc/netplan etc/network etc/NetworkManager \
    etc/cloud etc/udev etc/modules-load.d var/lib/cloud var/lib/NetworkManager var/log run; do
    mkdir -p /new/$folder
    mount -t tmpfs -o mode=755 tmpfs /new/$folder
done
cp -a /tree/etc/cloud/templates /new/etc/cloud/
rm -f /new/.dockerenv /new/etc/fstab /new/etc/crypttab /new/etc/hostname /new/etc/resolv.conf /new/etc/machine-id
tr -d - </proc/sys/kernel/random/uuid >/new/etc/machine-id
echo "127.0.0.1 localhost" >/new/etc/hosts
: >/new/etc/resolv.conf
cp -a /setup/files/. /new/

export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
if [ -e /setup/systemd ]; then
    exec /busybox switch_root /new /usr/lib/systemd/systemd
fi
/busybox mount -t proc proc /new/proc
/busybox mount -t sysfs sysfs /new/sys
/busybox mount -t devtmpfs devtmpfs /new/dev
/busybox mkdir /new/dev/shm
/busybox mount -t tmpfs tmpfs /new/dev/shm
/busybox ln -s /proc/self/fd /new/dev/fd
exec /busybox switch_root /new /usr/bin/python3 -IS /etc/lab-commands.py
