//! OpenSSH and PostgreSQL, from the packages openssh-server, openssh-client and postgresql.

use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use postern_harness::{Process, wait_until_blocking};

use crate::scene::{Scene, finish};

fn wait_for_listener(scene: &Scene, address: SocketAddr) -> Result<()> {
    let connect = || TcpStream::connect(address).is_ok();
    wait_until_blocking("the server", || scene.world.internet().enter(connect))
}

#[test]
#[ignore = "slow: make test-full"]
fn ssh_runs_a_command_with_input_and_a_half_close() -> Result<()> {
    let scene = Scene::start("allow: ['git.example.test:22']")?;
    let address = scene.world.address_of("git.example.test")?;
    scene.run("for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done")?;
    // sshd insists on /run/sshd, which it gets in a mount namespace of its own.
    let script = format!(
        "mount -t tmpfs none /run && mkdir /run/sshd && exec /usr/sbin/sshd -De -f /dev/null \
         -h $PWD/host -o ListenAddress={address} -o AuthorizedKeysFile=$PWD/user.pub \
         -o StrictModes=no -o PidFile=none -o UsePAM=yes -o LogLevel=ERROR"
    );
    let mut sshd = scene.world.internet().command("unshare");
    let _sshd = Process::spawn(
        sshd.args(["-m", "sh", "-c", &script])
            .current_dir(scene.world.dir()),
    )?;
    wait_for_listener(&scene, (address, 22).into())?;

    let ssh = "ssh -F /dev/null -i user -o BatchMode=yes -o LogLevel=ERROR \
               -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
    let output = scene.run(&format!(
        "head -c 3000000 /dev/zero | {ssh} git.example.test wc -c"
    ))?;
    assert_eq!(output.lines().last(), Some("3000000"));
    scene.apply("allow: [git.example.test]")?;
    assert!(
        scene
            .fails(&format!("{ssh} git.example.test true"))?
            .contains("refused")
    );
    Ok(())
}

#[test]
#[ignore = "slow: make test-full"]
fn psql_queries_with_and_without_tls() -> Result<()> {
    let scene = Scene::start("allow: ['db.example.test:5432']")?;
    let address = scene.world.address_of("db.example.test")?;
    let mut versions = std::fs::read_dir("/usr/lib/postgresql").context("install postgresql")?;
    let programs = versions
        .next()
        .context("install postgresql")??
        .path()
        .join("bin");
    let home = tempfile::tempdir()?;
    std::fs::set_permissions(&home, PermissionsExt::from_mode(0o777))?;
    let leaf = scene.world.ca().leaf(&["db.example.test"])?;
    for (from, to) in [
        (&leaf.certificate_file, "server.crt"),
        (&leaf.key_file, "server.key"),
    ] {
        std::fs::write(home.path().join(to), std::fs::read(from)?)?;
    }
    let as_postgres = |script: &str| {
        let mut command = scene.world.internet().command("setpriv");
        command.args([
            "--reuid=postgres",
            "--regid=postgres",
            "--clear-groups",
            "--pdeathsig=KILL",
        ]);
        command
            .args(["sh", "-c", script])
            .current_dir(&home)
            .env("BIN", &programs);
        command
    };
    let (made, output) = finish(&mut as_postgres(
        "$BIN/initdb -N --locale=C -A trust data && install -m 600 server.crt server.key data \
         && echo 'host all all all trust' > data/pg_hba.conf",
    ))?;
    ensure!(made, "{output}");
    let mut server = Process::spawn(&mut as_postgres(&format!(
        "exec $BIN/postgres -D data -l -F -h {address} -p 5432 -k '' -c log_min_messages=panic"
    )))?;
    let ready = || {
        scene
            .attempt("pg_isready -h db.example.test")
            .is_ok_and(|(ready, _)| ready)
    };
    wait_until_blocking("the server", ready)?;

    for mode in ["disable", "verify-full"] {
        let database =
            format!("host=db.example.test user=postgres sslmode={mode} sslrootcert=trusted.pem");
        assert_eq!(
            scene.run(&format!("psql -XAt '{database}' -c 'select 6 * 7'"))?,
            "42\n"
        );
    }
    // An orderly end lets it remove its shared memory.
    server.terminate()?;
    wait_until_blocking("the server to stop", || {
        !matches!(server.try_wait(), Ok(None))
    })
}
