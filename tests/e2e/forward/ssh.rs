//! OpenSSH, from the packages openssh-server and openssh-client.

use postern_harness::World;

use super::forward;
use crate::support::Guarded;
use crate::support::{Gateway, Run, binary, wait_until};

#[test]
#[ignore = "slow: make test-full"]
fn ssh_works_through_a_local_port_and_as_a_proxy_command() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let sandbox = Guarded::start(&gateway, "--name box");
    let shell = |script: &str| {
        let mut shell = world.host().command("sh");
        shell
            .env("POSTERN_HOME", gateway.home())
            .current_dir(world.dir());
        shell.args(["-c", script]).finish()
    };
    shell("for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done").expect_code(0);
    // sshd insists on /run/sshd, which it gets in a mount namespace of its own.
    let script = "mount -t tmpfs none /run && mkdir /run/sshd && exec /usr/sbin/sshd -De \
                  -f /dev/null -h $PWD/host -o ListenAddress=127.0.0.1 -o PidFile=none \
                  -o AuthorizedKeysFile=$PWD/user.pub -o StrictModes=no -o UsePAM=yes";
    let mut sshd = sandbox.network.command("unshare");
    let sshd = sshd
        .args(["-m", "sh", "-c", script])
        .current_dir(world.dir())
        .start();
    wait_until("sshd listens", || {
        sshd.stderr_so_far().contains("Server listening")
    });

    let _forwarder = forward(&world, &gateway, "2222:22");
    let ssh = "ssh -F /dev/null -i user -o BatchMode=yes -o LogLevel=ERROR \
               -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
    let proxy = format!(
        "-o 'ProxyCommand={} forward %h %p --stdio' box",
        binary().display()
    );
    for way in ["-p 2222 127.0.0.1", &proxy] {
        let script = format!("head -c 3000000 /dev/zero | {ssh} {way} 'wc -c; exit 7'");
        let finished = shell(&script).expect_code(7);
        assert_eq!(finished.stdout.lines().last(), Some("3000000"));
        assert!(!finished.stderr.contains("postern"), "{}", finished.stderr);
    }
}
