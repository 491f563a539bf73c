#!/busybox sh
# A VM's first process. Its root is the unpacked packages over the lab machine's files, both
# read-only, with changes kept in memory. The share named "setup" says what to start.
set -e
/busybox mkdir -p /bin /dev /proc /machine /tree /setup /memory /new
/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
for module in /modules/*.ko; do insmod "$module"; done
for share in machine tree setup; do
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 $share /$share
done
mount -t tmpfs -o mode=755 tmpfs /memory
mkdir /memory/changes /memory/work
mount -t overlay -o lowerdir=/tree:/machine,upperdir=/memory/changes,workdir=/memory/work overlay /new
. /setup/boot.sh
