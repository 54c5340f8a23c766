# Process 1 of the lab. If it fails the kernel panics, which ends the emulator without a status.
# $1 is a pattern for the ports that lead out, but for their numbers.
set -eu
export PATH=/usr/sbin:/usr/bin HOME=/root
pattern=$1
port() { compgen -G "$pattern$1"; }

mount -t sysfs sys /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /dev/pts /dev/shm
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
touch /etc/hosts /etc/resolv.conf
ip link set lo up
modprobe tun
fallocate -l 256M /swap
chmod 600 /swap
mkswap -q /swap
swapon /swap

# The first VM and the last make the kernel patch its scheduler, which an emulator must then
# translate anew. So one VM stays, as on a host in use.
python3 -c '
import fcntl, os, signal
CREATE_VM, CREATE_IRQCHIP, CREATE_VCPU = 0xAE01, 0xAE60, 0xAE41
vm = fcntl.ioctl(os.open("/dev/kvm", os.O_RDWR), CREATE_VM, 0)
fcntl.ioctl(vm, CREATE_IRQCHIP, 0)
fcntl.ioctl(vm, CREATE_VCPU, 0)
if os.fork() == 0:
    signal.pause()'

# The host's libraries fill gaps. If its glibc is the newer one they replace the lab's too.
own_glibc=$(getconf GNU_LIBC_VERSION)
newest_glibc=$(sort -V /lab/host-glibc - <<<"$own_glibc" | tail -n 1)
for library in /lab/libraries/*; do
    target=/usr/lib/x86_64-linux-gnu/${library##*/}
    if [[ -e $library && (! -e $target || $newest_glibc != "$own_glibc") ]]; then
        replacements+=("$library")
    fi
done
if [[ -v replacements ]]; then
    mv -t /usr/lib/x86_64-linux-gnu "${replacements[@]}"
fi

# Through files rather than pipes, which a process that the command leaves behind would hold open.
touch /lab/stdout /lab/stderr
bash /lab/command </dev/null >>/lab/stdout 2>>/lab/stderr &
command=$!
tail -c +1 -f --pid=$command /lab/stdout >"$(port 1)" &
tail -c +1 -f --pid=$command /lab/stderr >"$(port 2)" &
status=0
wait $command || status=$?
wait
if [[ -e /lab/kept ]]; then
    tar --sparse -cf - -C "$(</lab/kept)" . >"$(port 4)"
fi
echo $status >"$(port 3)"

echo b >/proc/sysrq-trigger
