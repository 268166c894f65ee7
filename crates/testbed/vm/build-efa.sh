#!/bin/sh
# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# build-efa.sh ROOT RELEASE DRIVER
# Builds efa.ko in the folder DRIVER, with the compiler and kernel headers that are unpacked under ROOT.
# It runs under busybox, in user and mount namespaces of its own, so it needs no privilege.
set -eu
root=$1
mkdir -p "$root/proc" "$root/dev" "$root/tmp" "$root/efa" "$root/busybox"
mount -o rbind /proc "$root/proc"
mount -o rbind /dev "$root/dev"
mount -o bind "$3" "$root/efa"
# Only an installation would make these links. Debian 12 has the folders instead.
for folder in bin lib lib64; do
    [ -e "$root/$folder" ] || ln -s "usr/$folder" "$root/$folder"
done
ln -sf x86_64-linux-gnu-as "$root/usr/bin/as"
ln -sf busybox "$root/bin/sh"
chroot "$root" /bin/busybox --install -s /busybox
# Type information is left out, because making it needs pahole and loading it slows the guest's start.
exec env -i PATH=/usr/bin:/bin:/busybox "$root/bin/busybox" chroot "$root" \
    make -j2 -C "/usr/src/linux-headers-$2" M=/efa CONFIG_INFINIBAND_EFA=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
