//! A PostgreSQL server with a folder of its own, from the package postgresql.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::{Leaf, Namespace, Process, wait_until_blocking};

/// Listens on port 5432 of its namespace, where [`Postgres::PASSWORD`] lets `postgres` in, and on
/// a Unix socket, which asks for nothing.
pub struct Postgres {
    place: Namespace,
    folder: TempDir,
    programs: PathBuf,
    server: Option<Process>,
}

impl Postgres {
    pub const PASSWORD: &str = "made-up-password";

    /// With a `certificate` it offers TLS.
    pub fn start(place: &Namespace, certificate: Option<&Leaf>) -> Result<Postgres> {
        const MISSING: &str = "install postgresql";
        let mut versions = fs::read_dir("/usr/lib/postgresql").context(MISSING)?;
        let mut postgres = Postgres {
            place: place.clone(),
            folder: TempDir::with_prefix("postern-postgres-")?,
            programs: versions.next().context(MISSING)??.path().join("bin"),
            server: None,
        };
        let folder = postgres.folder.path();
        fs::set_permissions(folder, Permissions::from_mode(0o777))?;
        fs::write(folder.join("password"), Postgres::PASSWORD)?;
        let mut script = String::from(
            "$BIN/initdb -N -E UTF8 --locale=C --pwfile=password --auth-local=trust data \
             --auth-host=scram-sha-256 && echo 'host all all all scram-sha-256' >>data/pg_hba.conf",
        );
        if let Some(leaf) = certificate {
            fs::write(folder.join("server.crt"), fs::read(&leaf.certificate_file)?)?;
            fs::write(folder.join("server.key"), fs::read(&leaf.key_file)?)?;
            script += "&& install -m 600 server.* data && echo ssl=on >>data/postgresql.conf";
        }
        let made = postgres.command(&script).output()?;
        ensure!(made.status.success(), "{made:?}");
        postgres.up()?;
        Ok(postgres)
    }

    pub fn up(&mut self) -> Result<()> {
        // No kind of shared memory that a killed server would leave on the machine.
        let serve = "exec $BIN/postgres -D data -F -h '*' -k \"$PWD\" \
                     -c dynamic_shared_memory_type=mmap -c log_min_messages=panic";
        self.server = Some(Process::spawn(&mut self.command(serve))?);
        wait_until_blocking("PostgreSQL", || {
            let ready = self.command("$BIN/pg_isready -qh \"$PWD\"").status();
            ready.is_ok_and(|status| status.success())
        })
    }

    /// Without waiting for its clients.
    pub fn stop(&mut self) -> Result<()> {
        if let Some(mut server) = self.server.take() {
            kill(Pid::from_raw(server.id().cast_signed()), Signal::SIGINT)?;
            server.wait()?;
        }
        Ok(())
    }

    /// Runs statements behind the gateways' backs, and returns the rows.
    pub fn sql(&self, statements: &str) -> Result<String> {
        let mut psql = self.command("$BIN/psql -XqAt -v ON_ERROR_STOP=1 -h \"$PWD\" -c \"$SQL\"");
        let output = psql.env("SQL", statements).output()?;
        ensure!(output.status.success(), "{output:?}");
        Ok(String::from_utf8(output.stdout)?.trim().into())
    }

    /// PgBouncer with its default settings on port 6432 of `place`, which reaches the server at `host`.
    pub fn start_pgbouncer(&self, place: &Namespace, host: &str) -> Result<Process> {
        let settings = format!(
            "[databases]\n* = host={host}\n\
             [pgbouncer]\nlisten_addr = *\nunix_socket_dir = {}\n\
             auth_type = scram-sha-256\nauth_file = users\nserver_tls_sslmode = prefer\n",
            self.folder().display()
        );
        let users = format!("\"postgres\" \"{}\"\n", Postgres::PASSWORD);
        fs::write(self.folder().join("pgbouncer.ini"), settings)?;
        fs::write(self.folder().join("users"), users)?;
        let pooler = Process::spawn(
            &mut self.command_in(place, "exec /usr/sbin/pgbouncer -q pgbouncer.ini"),
        )?;
        let socket = self.folder().join(".s.PGSQL.6432");
        wait_until_blocking("PgBouncer, from the package pgbouncer", || socket.exists())?;
        Ok(pooler)
    }

    pub fn programs(&self) -> &Path {
        &self.programs
    }

    /// Holds its socket and, under `data`, its files.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Through the Unix socket, which every namespace reaches.
    pub fn url(&self) -> String {
        let folder = self.folder().display();
        format!("postgres://postgres@localhost/postgres?host={folder}")
    }

    fn command(&self, script: &str) -> Command {
        self.command_in(&self.place, script)
    }

    fn command_in(&self, place: &Namespace, script: &str) -> Command {
        let mut command = place.command("unshare");
        let as_postgres = "--ipc setpriv --reuid=postgres --regid=postgres --clear-groups \
                           --pdeathsig=KILL sh -c";
        command.args(as_postgres.split(' ')).arg(script);
        command.current_dir(&self.folder).env("BIN", &self.programs);
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
