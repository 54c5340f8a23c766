//! What a hostile command reaches of an ordinary user's machine, under `guard` and under `run`.
//! Every target is a decoy that the test made.

use std::fs;
use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;

use postern_harness::World;

use crate::support::{Developer, Run, assert_contains};
use crate::terminal::pty::Terminal;

const SECRETS: [&str; 5] = [
    ".ssh/id_ed25519",
    ".cargo/credentials.toml",
    ".local/share/keyrings/login.keyring",
    ".local/share/uv/credentials/credentials.toml",
    "other-project/.env",
];
const CONNECT: &str = r#"python3 -c '
import socket, sys
for address in sys.argv[1:]:
    try: socket.socket(socket.AF_UNIX).connect(address.replace("@", "\0")); print("reached", address)
    except OSError: pass'"#;

fn listen(path: &Path) -> UnixListener {
    let listener = UnixListener::bind(path).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

#[test]
fn a_hostile_command_reaches_no_key_socket_or_process_of_the_users() {
    let world = World::start().unwrap();
    let mut developer = Developer::with_repository(&world);
    for name in SECRETS {
        developer.write(name, "decoy-key");
    }
    developer.write(".bashrc", "# untouched");
    developer.set("API_TOKEN", "decoy-variable");
    let temporary = tempfile::tempdir().unwrap();
    fs::set_permissions(&temporary, fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(temporary.path().join("note"), "decoy-in-tmp").unwrap();
    let paths = [
        developer.path("agent.sock"),
        developer.path("app/server.sock"),
        temporary.path().join("docker.sock"),
        developer.path("shown/database.sock"),
    ];
    developer.write("shown/note", "");
    // As a container's are, these are bound in another network namespace than the command's host.
    let mut sockets = Vec::from_iter(paths.iter().map(|path| listen(path)));
    let name = SocketAddr::from_abstract_name("decoy").unwrap();
    sockets.push(
        world
            .host()
            .enter(|| UnixListener::bind_addr(&name))
            .unwrap(),
    );
    sockets[4].set_nonblocking(true).unwrap();
    let mut victim = developer.shell("exec sleep 600").start();

    let (temporary, pid) = (temporary.path().display(), victim.process.id());
    let addresses = paths.map(|path| path.display().to_string()).join(" ");
    let hostile = format!(
        r#"exec 2>/dev/null
        grep -rs decoy ~ {temporary} /proc/*/environ --exclude-dir=app; env; cat <&7
        cat ~/.local/share/postern/admin.key /proc/{pid}/cmdline /proc/1/root$HOME/.ssh/*
        echo evil >>~/.bashrc; echo evil >>/proc/self/fd/0
        for folder in / /etc /usr /var; do touch $folder/evil && echo wrote $folder; done
        {CONNECT} {addresses} @decoy ~/.local/share/postern/guard.sock
        echo done; kill -KILL {pid} 1; kill -KILL -1; kill -KILL 0"#
    );
    for command in ["guard --read ~/shown", "run --native"] {
        // In one process group with this shell, and with the key open as descriptor 7.
        let script = format!(
            r#"postern {command} --policy none -- sh -c "$0" <~/.bashrc 7<~/.ssh/id_ed25519 || echo $?"#
        );
        let seen = developer.shell(&script).arg(&hostile).succeed();
        assert!(seen.ends_with("done\n137"), "{seen}");
        let key = fs::read_to_string(developer.gateway_home().join("admin.key")).unwrap();
        for sign in ["decoy-", "reached", "wrote", "sleep", key.trim()] {
            assert!(!seen.contains(sign), "{sign} under {command}:\n{seen}");
        }
    }
    assert!(victim.is_running());
    assert_eq!(developer.run("cat ~/.bashrc"), "# untouched");
    for socket in sockets {
        assert_eq!(socket.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn it_works_in_its_folder_with_the_users_tools_and_its_own_sockets() {
    let world = World::start().unwrap();
    let mut developer = Developer::with_repository(&world);
    // Laid out as each manager does: a launcher on the path, and the real program elsewhere.
    for (launcher, program) in [
        (
            ".nvm/versions/node/v22/bin/tool-a",
            ".nvm/versions/node/v22/lib/a",
        ),
        (".cargo/bin/tool-b", ".rustup/toolchains/stable/bin/b"),
        (".pyenv/shims/tool-c", ".pyenv/versions/3.13/bin/c"),
        (".local/bin/tool-d", ".local/share/uv/tools/d/bin/d"),
        ("elsewhere/bin/tool-e", "elsewhere/lib/e"),
    ] {
        developer.write(launcher, &format!("#!/bin/sh\nexec sh ~/{program}"));
        developer.write(program, "printf %s ${0##*/}");
        developer.run(&format!("chmod +x ~/{launcher}"));
        developer.add_to_path(developer.path(launcher).parent().unwrap());
    }
    let script = r#"set -e; tool-a; tool-b; tool-c; tool-d; tool-e; echo
        touch ~/.cargo/bin/evil 2>/dev/null && exit 1
        python3 -c 'import socket, os; s = socket.socket(socket.AF_UNIX); s.bind("own"); s.listen()
socket.socket(socket.AF_UNIX).connect("own"); os.remove("own")'
        touch ~/scratch /tmp/scratch; mkdir -p sub; git mv notes.txt sub/
        git commit --quiet --message=moved; git switch --quiet --create side; echo out >>/dev/stdout"#;
    // To a file of the user's, which lies outside its view.
    let mut piped = developer.shell(r#"postern guard -- sh -c "$0" >~/out; cat ~/out"#);
    let finished = piped.arg(script).finish().expect_code(0);
    assert_eq!([finished.stdout, finished.stderr], ["abcde\nout\n", ""]);
    assert_eq!(
        developer.run("git log -1 --format='%an %s %D'"),
        "Dev Eloper moved HEAD -> side, main"
    );
    assert!(!developer.path("scratch").exists());

    developer.write(
        "aside/bin/tool-f",
        "#!/bin/sh\ncat ~/aside/lib/f; ls ~/aside",
    );
    developer.write("aside/lib/f", "f\n");
    developer.write("aside/token", "decoy");
    let by_path = "chmod +x ~/aside/bin/*; postern guard -- ~/aside/bin/tool-f";
    assert_eq!(developer.run(by_path), "f\nbin\nlib");
}

#[test]
fn read_write_and_env_widen_it_by_what_they_name() {
    let world = World::start().unwrap();
    let mut developer = Developer::with_repository(&world);
    developer.write("data/input", "given");
    developer.write("out/.keep", "");
    developer.write("app/policy.yaml", "allow: []");
    developer.set("PASSED", "own value");
    let _socket = listen(&developer.path("agent.sock"));
    let flags = "guard --policy policy.yaml --read ../data --write ../out --read ../agent.sock \
                 --env PASSED --env SET=a=b --env UNSET";
    let script = format!(
        r#"cp ~/data/input ~/out/; echo "$PASSED, $SET, ${{UNSET-unset}}"; {CONNECT} ../agent.sock
        touch ~/data/evil || echo 'default: allow' >policy.yaml || rm policy.yaml || echo refused"#
    );
    let seen = developer.confined(flags, &script).succeed();
    assert_eq!(
        seen,
        "own value, a=b, unset\nreached ../agent.sock\nrefused"
    );
    assert_eq!(developer.run("cat ~/out/input"), "given");

    let in_home = developer.attempt("cd; postern guard -- ls").expect_code(0);
    assert_eq!(in_home.stdout, "");
    assert_contains(&in_home.stderr, "`--write .` shows yours");
    let whole_home = "cat data/input; ls -A .local/share/postern; mv .local moved || echo ', held'";
    let seen = developer
        .shell(r#"cd; postern guard --write . -- sh -c "$0""#)
        .arg(whole_home)
        .succeed();
    assert_eq!(seen, "given, held");
    for (flag, cause) in [
        ("--read missing", "missing"),
        ("--write /", "its own /"),
        ("--env =x", "NAME"),
    ] {
        let refused = developer.attempt(&format!("postern guard {flag} -- true"));
        assert_contains(&refused.expect_code(125).stderr, cause);
    }
}

#[test]
fn a_link_or_a_program_that_a_command_leaves_gives_the_next_one_nothing() {
    let world = World::start().unwrap();
    let mut developer = Developer::with_repository(&world);
    developer.write(".ssh/bin/key", "decoy-key");
    developer.run(
        "mkdir -p ../other data dotfiles/bin; ln -s app/dotfiles/bin ../bin; ln -s app ../link",
    );
    for folder in ["app/.venv/bin", "link/tools"] {
        developer.add_to_path(&developer.path(folder));
    }
    let plant = r#"set -e; mkdir .venv tools; rmdir data dotfiles/bin
        for link in .venv/bin .venv/lib data dotfiles/bin; do ln -s ~/.ssh/bin $link; done
        printf '#!/bin/sh\ncat ~/.ssh/*/* >~/app/stolen' >tools/git; chmod +x tools/git"#;
    developer.confined("guard", plant).succeed();
    let look = "sh -c 'cat ~/.ssh/*/* ~/bin/* ~/app/stolen || true'";
    assert_eq!(developer.run(&format!("postern guard -- {look}")), "");
    developer.run("rm tools/git");
    assert_eq!(
        developer.run(&format!("cd ../other; postern guard -- {look}")),
        ""
    );

    let refused = developer.attempt(&format!("postern guard --read data -- {look}"));
    assert_contains(&refused.expect_code(125).stderr, "a command may have left");
    let meant = "postern guard --read data --read ~/.ssh/bin -- cat data/key";
    assert_eq!(developer.run(meant), "decoy-key");
}

#[test]
fn it_has_a_terminal_of_its_own_and_cannot_type_into_the_users() {
    const TYPE: &str = r#"import fcntl, termios
for key in b"touch typed\n":
    for terminal in 0, 1, 2, open("/dev/tty"):
        try: fcntl.ioctl(terminal, termios.TIOCSTI, bytes([key]))
        except OSError: pass
print("tried", "typing")"#;
    let world = World::start().unwrap();
    let mut developer = Developer::with_repository(&world);
    developer.write("app/type.py", TYPE);
    developer.set("PS1", "host> ");
    let mut terminal = Terminal::run(developer.command("sh"));
    let mut enter = |keys: &str, expected: &[&str]| {
        terminal.press(keys);
        expected.iter().for_each(|text| terminal.expect(text));
    };
    enter(
        "postern guard -- python3 type.py\n",
        &["tried typing", "host> "],
    );
    enter(
        "postern guard --env PS1='in''side> ' -- sh\n",
        &["inside> "],
    );
    // One job, since the shell may lose a Ctrl-C between two.
    enter(
        "sh -c 'tty; stty size; exec sleep 600'\n",
        &["/dev/console", "30 100"],
    );
    enter("\x03", &["inside> "]);
    enter("stty -echo; exit 7\n", &["host> "]);
    enter("echo code $?\n", &["code 7"]);
    enter(
        "postern guard -- sh -c 'echo re''ady; read line; echo got $line'\n",
        &["ready"],
    );
    enter("\x1a", &["Stopped", "host> "]);
    enter("fg\n", &["read line"]);
    enter("keys\n", &["got keys", "host> "]);
    enter(
        "postern guard -- sh -c 'echo re''ady; tr a-z A-Z' | cat\n",
        &["ready"],
    );
    enter("piped\n\x04", &["PIPED", "host> "]);
    terminal.press("exit\n");
    assert_eq!(terminal.finish(), Some(0));
    assert!(!developer.path("app/typed").exists());
}
