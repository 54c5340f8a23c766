//! What a VM needs around it: folders, a namespace with a tap, and a way to ask the guest.

use std::cell::RefCell;
use std::fs;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use postern_harness::{Namespace, lab};
use postern_vmm_worker::{DiskRates, Launch, Machine, Start, Vm, WorkerKind, import_disk};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::time::{sleep, timeout};

use crate::guest;

/// Generous: the guest may be nested under emulation on a busy host.
pub const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Fixture {
    pub kind: WorkerKind,
    /// The base image, as the root of every chain.
    pub root: PathBuf,
    base: PathBuf,
    run_dirs: RefCell<Vec<PathBuf>>,
    home: TempDir,
}

pub struct Running {
    pub vm: Vm,
    pub run_dir: PathBuf,
    pub namespace: Namespace,
}

impl Fixture {
    pub fn new(kind: WorkerKind) -> Result<Self> {
        // Longer than a socket's path may be.
        let home = TempDir::with_prefix("postern-vms-".repeat(10))?;
        let (base, root) = (lab::base_image()?, home.path().join("root"));
        fs::create_dir(&root)?;
        import_disk(&base.join("disk.raw"), &root)?;
        guest::write_initramfs(&base, &home.path().join("initramfs"))?;
        Ok(Self {
            kind,
            root,
            base,
            run_dirs: RefCell::default(),
            home,
        })
    }

    pub fn folder(&self) -> Result<PathBuf> {
        Ok(TempDir::new_in(&self.home)?.keep())
    }

    pub fn boot(&self) -> Start {
        Start::Boot {
            vmlinux: self.base.join("vmlinux"),
            vmlinuz: self.base.join("vmlinuz"),
            initramfs: self.home.path().join("initramfs"),
            arguments: "quiet ipv6.disable=1".into(),
        }
    }

    pub fn request(&self, machine: Machine, chain: &[PathBuf], start: Start) -> Result<Launch> {
        let namespace = Namespace::create()?;
        let tap = namespace.open_tap()?;
        namespace.ip("link set tap0 address 02:00:00:00:00:01 up\n\
             address add 192.0.2.1/30 dev tap0\n\
             neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev tap0")?;
        let run_dir = self.folder()?;
        self.run_dirs.borrow_mut().push(run_dir.clone());
        Ok(Launch {
            kind: self.kind,
            name: "test".into(),
            machine,
            base_cpus: machine.cpus,
            disk_rates: DiskRates::default(),
            chain: chain.into(),
            start,
            run_dir,
            namespace: namespace.as_fd().try_clone_to_owned()?,
            tap,
            mac: [2, 0, 0, 0, 0, 2],
            spare: None,
        })
    }

    /// Returns once the guest has answered.
    pub async fn start(
        &self,
        machine: Machine,
        chain: &[PathBuf],
        start: Start,
    ) -> Result<Running> {
        self.launch(self.request(machine, chain, start)?).await
    }

    pub async fn launch(&self, launch: Launch) -> Result<Running> {
        let verb = if let Start::Restore = launch.start {
            "restore"
        } else {
            "boot"
        };
        let layers = launch.chain.len();
        let (run_dir, namespace) = (
            launch.run_dir.clone(),
            Namespace::from_fd(&launch.namespace)?,
        );
        let began = Instant::now();
        let vm = Vm::launch(launch).await?;
        let launched = began.elapsed();
        let running = Running {
            vm,
            run_dir,
            namespace,
        };
        running.sh("true").await?;
        let (kind, answered) = (self.kind, began.elapsed());
        println!(
            "{kind}: {verb} of {layers} layers: running {launched:.2?}, answer {answered:.2?}"
        );
        Ok(running)
    }
}

impl Drop for Fixture {
    /// Workers outlive their parent, so a failed test must end them.
    fn drop(&mut self) {
        let runtime = tokio::runtime::Runtime::new().expect("a runtime starts");
        for run_dir in self.run_dirs.take() {
            if let Ok(Some(vm)) = runtime.block_on(Vm::adopt(&run_dir)) {
                runtime.block_on(vm.kill());
            }
        }
    }
}

impl Running {
    pub async fn sh(&self, command: &str) -> Result<String> {
        let output = self.pipe(command, &[]).await?;
        Ok(String::from_utf8(output)?.trim().into())
    }

    pub async fn pipe(&self, command: &str, input: &[u8]) -> Result<Vec<u8>> {
        let outcome = tokio::select! {
            outcome = timeout(TIMEOUT, self.converse(command, input)) => outcome?,
            () = self.vm.exited() => Err(anyhow::anyhow!("the worker ended")),
        };
        outcome.with_context(|| format!("`{command}`; serial log:\n{}", log(&self.run_dir)))
    }

    async fn converse(&self, command: &str, input: &[u8]) -> Result<Vec<u8>> {
        let mut stream = loop {
            let socket = self.namespace.enter(TcpSocket::new_v4)?;
            let connection = socket.connect(guest::ADDRESS.parse()?);
            match timeout(Duration::from_secs(2), connection).await {
                Ok(Ok(stream)) => break stream,
                _ => sleep(Duration::from_millis(50)).await,
            }
        };
        let (mut reader, mut writer) = stream.split();
        let send = async {
            writer
                .write_all(&[command.as_bytes(), &[0], input].concat())
                .await?;
            writer.shutdown().await
        };
        let mut output = Vec::new();
        tokio::try_join!(send, reader.read_to_end(&mut output))?;
        let succeeded = output.pop() == Some(1);
        ensure!(succeeded, "it failed: {}", String::from_utf8_lossy(&output));
        Ok(output)
    }
}

impl Deref for Running {
    type Target = Vm;

    fn deref(&self) -> &Vm {
        &self.vm
    }
}

pub fn log(run_dir: &Path) -> String {
    String::from_utf8_lossy(&fs::read(run_dir.join("serial.log")).unwrap_or_default()).into()
}
