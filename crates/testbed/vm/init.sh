#!/busybox sh
# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# shellcheck shell=sh
# The guest's first program. It loads the drivers, makes the host's files its root, and becomes the agent.
set -eu
# Busybox finds its other commands through /proc.
/busybox mkdir /proc /host
/busybox mount -t proc proc /proc
for module in /modules/*.ko; do
    insmod "$module"
done
ip link set lo up
# Hosts that use RDMA lift this limit.
# shellcheck disable=SC3045
ulimit -l unlimited

mount -t virtiofs -o ro host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs dev /host/dev
mount -t tmpfs run /host/run
mkdir -m 1777 /host/dev/pts /host/dev/shm /host/run/tmp
mount -t devpts devpts /host/dev/pts
mount -t tmpfs shm /host/dev/shm
ln -s /proc/self/fd /host/dev/fd
ln -s fd/0 /host/dev/stdin
ln -s fd/1 /host/dev/stdout
ln -s fd/2 /host/dev/stderr
exec switch_root /host "$(readlink /agent)"
