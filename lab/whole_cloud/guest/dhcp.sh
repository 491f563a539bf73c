#!/bin/sh
# `/dhcp INTERFACE` leases an address. udhcpc then runs this script again, to apply the lease.
if [ -z "$interface" ]; then
    ip link set "$1" up
    exec udhcpc -i "$1" -s /dhcp -O staticroutes -O mtu -t 40 -T 1 -n -q
fi
[ "$1" = bound ] || exit 0
[ -z "$mtu" ] || ip link set "$interface" mtu "$mtu"
ip address add "$ip/$mask" dev "$interface"
# The first interface's routes win.
metric=$(cat "/sys/class/net/$interface/ifindex")
set -- ${staticroutes:-${router:+0.0.0.0/0 $router}}
while [ $# -gt 1 ]; do
    ip route add "$1" via "$2" dev "$interface" metric "$metric"
    shift 2
done
