# Writes boot.iso, which starts the kernel $1 on an ATA disk, and root.raw, a copy of the disk $2.
set -euo pipefail
PATH=$PATH:/usr/sbin
mkdir -p cd initramfs/{dev,modules,root,sys}
cp --sparse=always --reflink=auto "$2" root.raw

# The kernel has these drivers only as modules.
release=$(debugfs -R 'ls -p /usr/lib/modules' root.raw | cut -d / -f 6 | grep amd64)
drivers=(scsi/{scsi_common,scsi_mod,sd_mod} ata/{libata,ata_piix})
for number in "${!drivers[@]}"; do
    debugfs -R "cat /usr/lib/modules/$release/kernel/drivers/${drivers[number]}.ko.xz" root.raw |
        xz --decompress >"initramfs/modules/$number"
done
cp "$(command -v busybox)" initramfs/
cat >initramfs/init <<'END'
#!/busybox sh
set -e
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t devtmpfs dev /dev
/busybox mount -t sysfs sys /sys
# Their names depend on which answers first.
disk() { /busybox ls /sys/bus/scsi/devices/0:0:$1:0/block 2>/dev/null; }
until [ -b "/dev/$(disk 0)" ] && [ -b "/dev/$(disk 1)" ]; do /busybox sleep 0.1; done
/busybox mount -t ext4 "/dev/$(disk 0)" /root
exec /busybox switch_root /root /bin/bash -c "mount -t proc proc /proc; mount -t devtmpfs dev /dev
    for port in /dev/ttyS[123]; do stty -F \$port 115200 raw; done
    /sbin/modprobe kvm-intel; tar -xmf /dev/$(disk 1) --keep-directory-symlink -C /
    exec bash /lab/init /dev/ttyS"
END
chmod +x initramfs/init
(cd initramfs && find . | busybox cpio -o -H newc) >cd/initrd

cp "$1" cd/vmlinuz
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 cd/
echo "default vmlinuz initrd=initrd console=ttyS0,115200 quiet panic=-1 reboot=triple" \
    "mitigations=off nowatchdog" >cd/isolinux.cfg
xorriso -as mkisofs -quiet -o boot.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table cd
