//! `postern cp`.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::process::Command;

use postern_harness::World;

use super::pty::Terminal;
use super::random_bytes;
use crate::support::{Gateway, Run, assert_contains, install_binary, wait_until};

const UNPRIVILEGED: u32 = 61_000;
const DESCRIBE: &str = "find . -type l -printf '%p %l\\n' -o ! -type p -printf '%p %M %Ts\\n' \
                        | LC_ALL=C sort; cksum shut/data";

pub fn on_host(gateway: &Gateway, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell
        .args(["-ec", script])
        .current_dir(gateway.path(""))
        .succeed()
}

pub fn a_folder_goes_there_and_back(gateway: &Gateway) {
    on_host(gateway, "mkdir -p app/shut app/empty");
    fs::write(gateway.path("app/shut/data"), random_bytes(1 << 20)).unwrap();
    let furnish = "cd app; echo 'echo ran' > 'r \"é\"'; chmod 750 r*; ln -s shut/data near
                   ln -s /nowhere far; mkfifo pipe; chmod 555 shut";
    let original = on_host(gateway, &format!("{furnish}; {DESCRIBE}"));

    let sent = gateway.attempt("cp app box:").expect_code(0);
    assert_eq!(sent.stdout, "");
    assert_eq!(sent.stderr.lines().count(), 1);
    assert_contains(&sent.stderr, "left out /home/user/app/pipe");
    let in_guest = format!("cd app; {DESCRIBE}; find . ! -user user");
    assert_eq!(gateway.shell("box", &in_guest).succeed(), original);

    gateway.run("cp box:app back/again");
    assert_eq!(
        on_host(gateway, &format!("cd back/again; {DESCRIBE}")),
        original
    );

    gateway.run("cp --user root app/near box:/opt/made/");
    let made = gateway.run("exec box -- stat -c %U:%F /opt/made /opt/made/near");
    assert_eq!(made, "root:directory\nroot:regular file");
}

pub fn a_copy_needs_no_root(world: &World, gateway: &Gateway) {
    let folder = gateway.path("unprivileged");
    fs::create_dir(&folder).unwrap();
    chown(&folder, Some(UNPRIVILEGED), None).unwrap();

    let program = gateway.path("postern");
    install_binary(&program);
    let cp = |source, destination| {
        let mut command = world.host().command("setpriv");
        command.args([
            format!("--reuid={UNPRIVILEGED}"),
            format!("--regid={UNPRIVILEGED}"),
        ]);
        command.arg("--clear-groups").arg(&program);
        command
            .args(["cp", source, destination])
            .current_dir(&folder);
        command.env("POSTERN_URL", "http://127.0.0.1:7070");
        command.env("POSTERN_API_KEY", gateway.key()).finish()
    };
    cp("box:app", ".").expect_code(0);
    let data = folder.join("app/shut/data").metadata().unwrap();
    assert_eq!((data.uid(), data.len()), (UNPRIVILEGED, 1 << 20));

    on_host(gateway, "umask 77; echo > unprivileged/app/secret");
    let refused = cp("app", "box:second").expect_code(1);
    assert_contains(&refused.stderr, "app/secret: Permission denied");
    let refused = cp("box:app/shut/data", "..").expect_code(1);
    assert_contains(&refused.stderr, "data: Permission denied");
}

pub fn failures_name_their_cause(gateway: &Gateway) {
    let prepare = "mkfifo pipe; mkdir small; sudo mount -t tmpfs -o size=64k none small";
    gateway.shell("box", prepare).succeed();
    for (line, reason) in [
        ("cp app back", "SB:PATH"),
        ("cp nothing box:", "cannot read nothing"),
        ("cp app nobody:", "nobody"),
        (
            "cp box:nothing unmade/x",
            "/home/user/nothing does not exist",
        ),
        ("cp box:pipe unmade/x", "neither a file nor a folder"),
        ("cp app box:.profile", "in the way"),
        ("cp app box:small", "No space left"),
        ("cp box:app box:app/inner", "postern exec"),
    ] {
        gateway.refuses(line, reason);
    }
    assert!(!gateway.path("unmade").exists());
}

pub fn progress_shows_and_an_interruption_loses_nothing(gateway: &Gateway) {
    let mut terminal = Terminal::run(gateway.command(&["cp", "app/shut/data", "box:shown"]));
    terminal.expect("%  0B of 1M");
    terminal.expect("Copied 1M at ");
    assert_eq!(terminal.finish(), Some(0));

    gateway.run("exec box -- truncate -s 4G huge");
    on_host(gateway, "mkdir kept; echo precious > kept/huge");
    let names = || gateway.path("kept").read_dir().unwrap().count();
    let mut terminal = Terminal::run(gateway.command(&["cp", "box:huge", "kept"]));
    terminal.expect(" of 4G");
    wait_until("the copy has begun", || names() == 2);
    terminal.press("\x03");
    assert_eq!(terminal.finish(), Some(130));
    assert_eq!(
        on_host(gateway, "ls -A kept; cat kept/huge"),
        "huge\nprecious"
    );
}

pub fn one_sandbox_copies_to_another(gateway: &Gateway) {
    gateway.run("create --name other");
    gateway.run("cp box:app/. other:copy");
    let copy = gateway
        .shell("other", &format!("cd copy; {DESCRIBE}"))
        .succeed();
    assert_eq!(copy, on_host(gateway, &format!("cd app; {DESCRIBE}")));
    gateway.run("kill other");
}
