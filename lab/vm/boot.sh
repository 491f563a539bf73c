# Sourced by init.sh, with the VM's root at /new.

# Hide what makes the lab machine itself: its services, disks, network set-up and cloud.
for folder in etc/systemd/system etc/systemd/network etc/netplan etc/network etc/NetworkManager \
    etc/cloud etc/udev etc/modules-load.d var/lib/cloud var/lib/NetworkManager var/log run; do
    mkdir -p /new/$folder
    mount -t tmpfs -o mode=755 tmpfs /new/$folder
done
mkdir /new/etc/cloud/cloud.cfg.d
cp /tree/etc/cloud/cloud.cfg.d/05_logging.cfg /new/etc/cloud/cloud.cfg.d/
rm -f /new/.dockerenv /new/etc/fstab /new/etc/crypttab /new/etc/hostname /new/etc/resolv.conf /new/etc/machine-id
tr -d - </proc/sys/kernel/random/uuid >/new/etc/machine-id
echo "127.0.0.1 localhost" >/new/etc/hosts
[ -L /setup/files/etc/resolv.conf ] || : >/new/etc/resolv.conf
# udev looks up groups that only installing it would have made. Asking systemd deadlocks a reload.
printf '%s: files\n' passwd group shadow hosts >/new/etc/nsswitch.conf
cp -a /setup/files/. /new/

export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
if [ -e /setup/systemd ]; then
    # Generators run at every reload, slowly, and the guest needs only netplan's.
    /busybox mkdir -p /new/etc/systemd/system-generators
    for generator in /new/usr/lib/systemd/system-generators/*; do
        name=${generator##*/}
        [ "$name" = netplan ] || /busybox ln -sf /dev/null "/new/etc/systemd/system-generators/$name"
    done
    exec /busybox switch_root /new /usr/lib/systemd/systemd
fi
/busybox mount -t proc proc /new/proc
/busybox mount -t sysfs sysfs /new/sys
/busybox mount -t devtmpfs devtmpfs /new/dev
/busybox mkdir /new/dev/shm
/busybox mount -t tmpfs tmpfs /new/dev/shm
/busybox ln -s /proc/self/fd /new/dev/fd
/busybox ln -s fd/0 /new/dev/stdin
/busybox ln -s fd/1 /new/dev/stdout
/busybox ln -s fd/2 /new/dev/stderr
exec /busybox switch_root /new /usr/bin/python3 -IS /etc/lab-commands.py
