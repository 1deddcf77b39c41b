#!/bin/sh
# Readies an Ubuntu instance: Python's venv, and its first local SSD at /mnt/ssd.
set -eu

if ! python3 -c 'import ensurepip' 2>/dev/null; then
    cloud-init status --wait >/dev/null || true
    sudo apt-get -qq -o DPkg::Lock::Timeout=600 update
    sudo apt-get -qq -o DPkg::Lock::Timeout=600 install -y python3-venv
fi

if ! mountpoint -q /mnt/ssd; then
    set -- /dev/disk/by-id/nvme-Amazon_EC2_NVMe_Instance_Storage_*
    [ -e "$1" ] || { echo "this instance has no local SSD: choose a type such as m6id" >&2; exit 1; }
    # A disk that has a file system may have spools.
    sudo blkid -p "$1" >/dev/null || sudo mkfs.ext4 -q "$1"
    sudo mkdir -p /mnt/ssd
    sudo mount -o noatime "$1" /mnt/ssd
    sudo chown "$(id -u):$(id -g)" /mnt/ssd
fi
