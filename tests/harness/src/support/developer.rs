//! A made-up user without sudo, on the host of a world, with an installed binary and an empty home.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::{Gid, Pid, Uid, setgid, setgroups, setuid};
use tempfile::TempDir;

use super::gateway::{cache, kill_workers};
use super::{Finished, Run, enter_own_mounts, install_binary, wait_until, worker};
use crate::{World, lab};

const ID: u32 = 4242;
const NONE: Option<&str> = None;
const REPOSITORY: &str = "git config --global user.name 'Dev Eloper'
git config --global user.email dev@example.test
git init --quiet --initial-branch=main app && cd app
echo first >notes.txt && echo .env >.gitignore && echo decoy-in-env >.env
git add . && git commit --quiet --message=first";

pub struct Developer<'world> {
    world: &'world World,
    folder: TempDir,
    env: Vec<(String, String)>,
    /// A file that a later mount covers cannot be deleted, so these are undone first.
    mounts: Mutex<Vec<String>>,
}

impl<'world> Developer<'world> {
    /// The account, its subordinate ids and its devices exist among this thread's own mounts.
    pub fn new(world: &'world World) -> Self {
        enter_own_mounts();
        let mut folder = tempfile::Builder::new();
        folder
            .prefix("test-")
            .permissions(Permissions::from_mode(0o755));
        let mut developer = Developer {
            world,
            folder: folder.tempdir_in(cache()).unwrap(),
            env: Vec::new(),
            mounts: Mutex::default(),
        };
        let [home, bin, authority] = ["home", "bin", "ca.pem"].map(|it| developer.outside(it));
        for folder in [&home, &bin] {
            fs::create_dir(folder).unwrap();
        }
        chown(&home, Some(ID), Some(ID)).unwrap();
        install_binary(&bin.join("postern"));
        fs::write(&authority, fs::read(world.ca().file()).unwrap()).unwrap();

        let accounts = fs::read_to_string("/etc/passwd").unwrap();
        let account = format!("dev:x:{ID}:{ID}::{}:/bin/sh\n", home.display());
        developer.replace("/etc/passwd", &(accounts + &account));
        developer.replace("/etc/subuid", "dev:200000:65536\n");
        developer.replace("/etc/subgid", "dev:200000:65536\n");
        developer.open_device("/dev/net/tun", 200, 0o666);
        developer.open_device("/dev/kvm", 232, 0o666);
        developer.set("HOME", &home);
        developer.set(
            "PATH",
            format!("{}:/usr/local/bin:/usr/bin:/bin", bin.display()),
        );
        developer.set("POSTERN_UPSTREAM_CA", &authority);
        developer
    }

    /// With a git name, and the repository `~/app`, which ignores its `.env`.
    pub fn with_repository(world: &'world World) -> Self {
        let developer = Developer::new(world);
        developer.run(REPOSITORY);
        developer
    }

    /// Gives its gateway the images, which are built as this user when first asked for. That takes
    /// Debian's archive, and so happens outside the world.
    pub fn use_images(&mut self, templates: &str) {
        let images = cache().join("developer");
        fs::create_dir_all(&images).unwrap();
        chown(&images, Some(ID), Some(ID)).unwrap();
        // The lab has no network.
        if lab::is_inside() {
            let _ = symlink("../base", images.join("base"));
        }
        self.set("POSTERN_CACHE", &images);
        self.set("POSTERN_WORKER", worker());
        let mut prepare = Command::new(self.outside("bin/postern"));
        self.become_user(prepare.arg("prepare").args(templates.split(' ')));
        let proxies = ["http_proxy", "https_proxy", "no_proxy"].into_iter();
        prepare.envs(proxies.filter_map(|name| Some((name, std::env::var(name).ok()?))));
        assert!(prepare.status().unwrap().success());
    }

    /// For every later command.
    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.env
            .push((name.into(), value.as_ref().to_str().unwrap().into()));
    }

    pub fn add_to_path(&mut self, folder: &Path) {
        let (_, path) = self.env.iter().rfind(|(name, _)| name == "PATH").unwrap();
        self.set("PATH", format!("{}:{path}", folder.display()));
    }

    /// Shows this content as a file of the system.
    pub fn replace(&self, path: &str, content: &str) {
        let (_, file) = tempfile::NamedTempFile::new_in(self.folder.path())
            .unwrap()
            .keep()
            .unwrap();
        fs::write(&file, content).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
        self.show(&file, path);
    }

    /// Shows a node of the test's own for a miscellaneous device, if the machine has that.
    pub fn open_device(&self, path: &str, minor: u64, mode: u32) {
        let node = self.outside(&format!("device-{minor}-{mode:o}"));
        mknod(&node, SFlag::S_IFCHR, Mode::empty(), makedev(10, minor)).unwrap();
        fs::set_permissions(&node, Permissions::from_mode(mode)).unwrap();
        if Path::new(path).exists() {
            self.show(&node, path);
        }
    }

    pub fn world(&self) -> &'world World {
        self.world
    }

    /// Below the home.
    pub fn path(&self, name: &str) -> PathBuf {
        self.outside("home").join(name)
    }

    /// Beside the home, where only root writes.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: &str) {
        let mut shell = self.shell(r#"cd && mkdir -p "$(dirname "$0")" && cat >"$0""#);
        shell
            .arg(name)
            .start_with(content.as_bytes())
            .finish()
            .expect_code(0);
    }

    /// In `~/app` once that exists, and else in the home.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.world.host().command(program);
        let dns = self.world.dns().address().ip();
        self.world.use_dns_server(&mut command, dns).unwrap();
        self.become_user(&mut command);
        command
    }

    /// It ends at the first command that fails.
    pub fn shell(&self, script: &str) -> Command {
        let mut shell = self.command("sh");
        shell.args(["-ec", script]);
        shell
    }

    /// `postern` with these space-separated arguments, and then `-- sh -c SCRIPT`.
    pub fn confined(&self, arguments: &str, script: &str) -> Command {
        let mut command = self.command("postern");
        command
            .args(arguments.split(' '))
            .args(["--", "sh", "-c", script]);
        command
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.shell(script).succeed()
    }

    pub fn attempt(&self, script: &str) -> Finished {
        self.shell(script).finish()
    }

    pub fn gateway_home(&self) -> PathBuf {
        self.path(".local/share/postern")
    }

    /// `None` unless the user's own gateway is running.
    pub fn gateway_pid(&self) -> Option<u32> {
        let socket = UnixStream::connect(self.gateway_home().join("guard.sock")).ok()?;
        Some(
            getsockopt(&socket, PeerCredentials)
                .unwrap()
                .pid()
                .cast_unsigned(),
        )
    }

    pub fn crash_gateway(&self) {
        let Some(pid) = self.gateway_pid() else {
            return;
        };
        let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL);
        wait_until("the gateway ends", || self.gateway_pid() != Some(pid));
    }

    fn show(&self, file: &Path, path: &str) {
        mount(Some(file), path, NONE, MsFlags::MS_BIND, NONE).unwrap();
        self.mounts.lock().unwrap().push(path.into());
    }

    fn become_user(&self, command: &mut Command) {
        let folder = Some(self.path("app")).filter(|it| it.exists());
        command.current_dir(folder.unwrap_or(self.path("")));
        command.env_clear().envs(self.env.iter().cloned());
        let change = || {
            setgroups(&[])?;
            setgid(Gid::from_raw(ID))?;
            Ok(setuid(Uid::from_raw(ID))?)
        };
        // SAFETY: the hook only makes system calls.
        unsafe { command.pre_exec(change) };
    }
}

impl Drop for Developer<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.gateway_home().join("gateway.log"));
            eprintln!("--- the user's gateway said:\n{}", log.unwrap_or_default());
        }
        self.crash_gateway();
        kill_workers(&self.gateway_home());
        for path in self.mounts.lock().unwrap().iter() {
            let _ = umount2(path.as_str(), MntFlags::MNT_DETACH);
        }
    }
}
