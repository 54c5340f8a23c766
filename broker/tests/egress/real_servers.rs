//! OpenSSH and PostgreSQL, from the packages openssh-server, openssh-client and postgresql.

use std::net::{SocketAddr, TcpStream};

use anyhow::Result;
use postern_harness::{Postgres, Process, wait_until_blocking};

use crate::fixture::Fixture;

fn wait_for_listener(fixture: &Fixture, address: SocketAddr) -> Result<()> {
    let connect = || TcpStream::connect(address).is_ok();
    wait_until_blocking("the server", || fixture.world.internet().enter(connect))
}

#[test]
#[ignore = "slow: make test-full"]
fn ssh_runs_a_command_with_input_and_a_half_close() -> Result<()> {
    let fixture = Fixture::start("allow: ['git.example.test:22']")?;
    let address = fixture.world.address_of("git.example.test")?;
    fixture.run("for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done")?;
    // sshd insists on /run/sshd, which it gets in a mount namespace of its own.
    let script = format!(
        "mount -t tmpfs none /run && mkdir /run/sshd && exec /usr/sbin/sshd -De -f /dev/null \
         -h $PWD/host -o ListenAddress={address} -o AuthorizedKeysFile=$PWD/user.pub \
         -o StrictModes=no -o PidFile=none -o UsePAM=yes -o LogLevel=ERROR"
    );
    let mut sshd = fixture.world.internet().command("unshare");
    let _sshd = Process::spawn(
        sshd.args(["-m", "sh", "-c", &script])
            .current_dir(fixture.world.dir()),
    )?;
    wait_for_listener(&fixture, (address, 22).into())?;

    let ssh = "ssh -F /dev/null -i user -o BatchMode=yes -o LogLevel=ERROR \
               -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
    let output = fixture.run(&format!(
        "head -c 3000000 /dev/zero | {ssh} git.example.test wc -c"
    ))?;
    assert_eq!(output.lines().last(), Some("3000000"));
    fixture.apply("allow: [git.example.test]")?;
    assert!(
        fixture
            .fails(&format!("{ssh} git.example.test true"))?
            .contains("refused")
    );
    Ok(())
}

#[test]
#[ignore = "slow: make test-full"]
fn psql_queries_with_and_without_tls() -> Result<()> {
    let fixture = Fixture::start("allow: ['db.example.test:5432']")?;
    fixture.world.address_of("db.example.test")?;
    let leaf = fixture.world.ca().leaf(&["db.example.test"])?;
    let _server = Postgres::start(fixture.world.internet(), Some(&leaf))?;

    for mode in ["disable", "verify-full"] {
        let database = format!(
            "host=db.example.test user=postgres password={} sslmode={mode} \
             sslrootcert=trusted.pem",
            Postgres::PASSWORD
        );
        assert_eq!(
            fixture.run(&format!("psql -XAt '{database}' -c 'select 6 * 7'"))?,
            "42\n"
        );
    }
    Ok(())
}
