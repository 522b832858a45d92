#!/bin/busybox sh
# A guest's first process. Its arguments go to the tests. If it fails, the kernel panics.
set -e
/bin/busybox --install -s /bin
export PATH=/usr/bin:/bin DBWEIR_BIN=/usr/bin/dbweir

mkdir -p /proc /sys /dev /run /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
find "/modules/$(uname -r)" -name '*.xz' -exec unxz {} +
for module in "/modules/$(uname -r)"/*; do insmod "$module"; done

[ "$(nproc)" = 2 ] || export DBWEIR_ALL_CPUS=1
status=0
if [ -e /usr/bin/tests ]; then
    chown -R nobody /cluster
    RUSTC_BOOTSTRAP=1 tests -Zunstable-options --report-time --ignored --test-threads=1 --color=never "$@" || status=$?
else
    dbweir doctor || status=$?
fi
echo "the tests ended with status $status"
# Setting the terminal waits until all that was written to it is out.
stty sane
poweroff -f
