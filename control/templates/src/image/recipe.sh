# Turns a minimal Debian into the built-in images. Runs inside it, as root, one step a call.
# When a change here alters an image, raise its RECIPE, in build.rs or derived.rs.
set -eu
umask 022
export DEBIAN_FRONTEND=noninteractive
apt="apt-get --yes --quiet --no-install-recommends -o Acquire::Retries=3 -o Dpkg::Use-Pty=0"

packages() {
    # shellcheck disable=SC2016  # apt expands it
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | head -n 1)
    mirror=${mirror%/}
    rm -f /etc/apt/sources.list /etc/apt/sources.list.d/*
    cat >/etc/apt/sources.list <<END
deb $mirror $SUITE main
deb $mirror $SUITE-updates main
deb $mirror-security $SUITE-security main
END
    echo 'Acquire::Languages "none";' >/etc/apt/apt.conf.d/no-translations
    $apt update --error-on=any
    $apt upgrade
    $apt install ca-certificates curl git iproute2 kmod netbase nftables nodejs npm \
        openssh-client procps python-is-python3 python3 python3-pip python3-venv sudo \
        unzip xz-utils
}

# The package is only unpacked: its hooks would build an initramfs that nothing boots.
# What the host needs in order to boot the image is left in /outside.
kernel() {
    mkdir -p /outside/boot-modules /tmp/kernel
    cd /tmp/kernel
    package=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/^ *Depends: //p' | head -n 1)
    version=${package#linux-image-}
    apt-get --quiet -o Acquire::Retries=3 -o APT::Sandbox::User=root download "$package"
    dpkg-deb --extract ./*.deb .
    mkdir -p /usr/lib/modules
    mv "usr/lib/modules/$version" /usr/lib/modules/
    mv "boot/config-$version" /boot/
    mv "boot/vmlinuz-$version" /outside/vmlinuz
    depmod "$version"
    cp -a "/usr/lib/modules/$version" /outside/modules

    # Numbered in load order, and unpacked here because xz is slow on an emulated CPU.
    modprobe --set-version "$version" --show-depends --all \
        virtio_mmio virtio_blk virtio_net tcp_diag >needed
    number=10
    # shellcheck disable=SC2013  # the paths have no spaces
    for module in $(awk '$1 == "insmod" && !seen[$2]++ { print $2 }' needed); do
        xz --decompress --stdout "$module" >"/outside/boot-modules/$number-$(basename "$module" .xz)"
        number=$((number + 1))
    done
}

settings() {
    useradd --uid 1000 --user-group --groups sudo --create-home --shell /bin/bash user
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
    chmod 440 /etc/sudoers.d/user
    # A sandbox is its own virtual environment.
    printf '[global]\nbreak-system-packages = true\n' >/etc/pip.conf
    tidy
}

# The next two start from the finished base image.
agent() {
    $apt update --error-on=any
    $apt install build-essential fd-find file gh jq less pkgconf python3-dev ripgrep
    tidy
}

code_interpreter() {
    $apt update --error-on=any
    $apt install libopenblas0-pthread python3-ipython python3-matplotlib python3-numpy \
        python3-pandas
    # Fills the font cache, which would take an emulated CPU a long time.
    HOME=/home/user setpriv --reuid user --regid user --clear-groups \
        python3 -c 'import matplotlib.font_manager'
    tidy
}

# Whatever describes the build host or the build. The agent writes the network files at boot.
tidy() {
    rm -f /etc/resolv.conf /etc/hostname /etc/hosts /etc/machine-id /var/lib/dbus/machine-id \
        /etc/apt/apt.conf /etc/apt/apt.conf.d/*proxy* /etc/dpkg/dpkg.cfg.d/postern-build
    apt-get clean
    rm -rf /var/lib/apt/lists/* /var/cache/debconf/*-old /var/lib/dpkg/*-old
    find /tmp /run -mindepth 1 -delete
    find /var/log /usr/share/doc /usr/share/info /usr/share/locale /usr/share/man \
        -type f ! -name copyright -delete
    find /usr/share/man -xtype l -delete
}

"$1"
