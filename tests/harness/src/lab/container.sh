# Runs its arguments as a container's runtime would on cgroup v2, and clears up after them.
set -eu
echo +memory +cpu +pids >/sys/fs/cgroup/cgroup.subtree_control
own=/sys/fs/cgroup/container-$$
mkdir "$own"
trap 'find "$own" -depth -type d -delete' EXIT
(
    echo 0 >"$own/cgroup.procs"
    exec unshare --cgroup --mount sh -ec '
        umount /sys/fs/cgroup
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        "$@"' container "$@"
)
