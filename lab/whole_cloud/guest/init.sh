#!/bin/busybox sh
# The guest's first process. It gets its name, key and user data from the metadata service.
export PATH=/bin
/bin/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mkdir /dev/pts
mount -t devpts devpts /dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
for module in /modules/*.ko; do
    case $module in
    # The userspace datapath does not fill in offloaded checksums.
    *virtio_net*) insmod "$module" csum=0 gso=0 ;;
    *) insmod "$module" ;;
    esac
done
echo 'root:x:0:0::/root:/bin/bash' >/etc/passwd
echo /bin/bash >/etc/shells
chmod 700 /root

# A soft reboot presses the power button.
mkdir -p /etc/acpi/PWRF
printf '#!/bin/sh\npoweroff -f\n' >/etc/acpi/PWRF/00000080
chmod +x /etc/acpi/PWRF/00000080
acpid -l /dev/null -p /run/acpid.pid

ip link set lo up
if /dhcp eth0; then url=http://169.254.169.254; else url='http://[fe80::a9fe:a9fe%25eth0]'; fi

# Each document is asked for once, since a guest's first request must succeed.
fetch() {
    curl -fsS --max-time 120 -o "$2" "$url/$1" || echo "$1" >>/run/missed
}
: >/run/missed
fetch openstack/latest/meta_data.json /run/meta_data.json
fetch latest/meta-data/hostname /run/hostname
fetch latest/meta-data/public-keys/0/openssh-key /root/.ssh/authorized_keys
fetch openstack/latest/user_data /run/user_data
hostname -F /run/hostname
if [ "$(head -c 2 /run/user_data)" = '#!' ]; then
    chmod +x /run/user_data
    /run/user_data
fi

echo "Up after $(cut -d ' ' -f 1 /proc/uptime) s. Documents missed: $(xargs </run/missed)"
dropbear -R -s -P /run/dropbear.pid
echo 'ttyS0::respawn:/bin/getty -L 0 ttyS0' >/etc/inittab
exec /bin/init
