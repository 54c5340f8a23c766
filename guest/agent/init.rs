//! The agent's executable: `/init` in the initramfs.

fn main() {
    postern_guest::run_as_init()
}
