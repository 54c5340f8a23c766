//! One VM as one process: the KVM VMM, the emulator driver and snapshot files.
