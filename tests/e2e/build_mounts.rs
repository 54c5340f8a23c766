//! `RUN --mount`, and here-documents in `COPY`.

use std::fs;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use postern_harness::World;

use crate::support::{Gateway, Run, assert_contains, wait_until};

const SECRET: &str = "made-up-secret-61f0c7";
const DOCKERFILE: &str = r#"FROM base AS tools
COPY --chmod=755 <<'END' /opt/tools/greet
#!/bin/sh
echo "hello $1"
END

FROM base
ARG WHO=world
WORKDIR /app
COPY <<first <<-"second" notes/
"$WHO" \$WHO a\n
first
	$WHO
	second
RUN --mount=target=/src --mount=type=secret,id=file,target=/src/deep/key,uid=1000 \
    --mount=type=bind,source=input,target=one --mount=from=tools,src=/opt/tools,dst=/tools,rw \
    --mount=type=secret,id=file --mount=type=secret,id=variable,env=TOKEN \
    --mount=type=secret,id=absent --mount=type=tmpfs,target=/scratch \
    ! touch /src/new && touch /tools/new /scratch/new && test ! -e /run/secrets/absent \
    && echo $(cat /src/input one) $(/tools/greet $WHO) $(stat -c %u:%a /src/deep/key) \
        $(wc -c </run/secrets/file) ${#TOKEN} >seen
RUN test -z "$TOKEN$(ls -A /dev/shm)" && test ! -e /run/secrets
"#;

#[test]
#[ignore = "slow: make test-full"]
fn a_step_sees_its_mounts_and_the_template_keeps_nothing_of_them() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    fs::create_dir(gateway.path("app")).unwrap();
    gateway.write("app/Dockerfile", DOCKERFILE);
    gateway.write("app/input", "old\n");
    gateway.write("key", SECRET);
    let line = "template build app --dockerfile app/Dockerfile \
                --secret id=file,src=key --secret id=variable,env=VALUE";
    let build = || {
        let mut command = gateway.command(&Vec::from_iter(line.split(' ')));
        let log = command.env("VALUE", SECRET).finish().expect_code(0).stderr;
        log.matches("  cached").count()
    };
    build();
    let steps = build();
    gateway.write("app/input", "new\n");
    assert_eq!(build(), steps - 2, "a bound file is part of the cache key");

    gateway.run("create --name box --template app");
    let script =
        "cat seen notes/first notes/second; ls -d * /src /tools /scratch 2>/dev/null | xargs";
    assert_eq!(
        gateway.shell("box", script).succeed(),
        "new new hello world 1000:400 21 21\n\"world\" $WHO a\\n\n$WHO\nnotes seen"
    );
    gateway.run("kill box");
    // Only what the build saved: the base image's own layer is gibibytes long.
    let mut search = Command::new("find");
    search
        .arg(gateway.home())
        .args(["-type", "f", "-size", "-2G"]);
    search.args(["-exec", "grep", "-lF", SECRET, "{}", "+"]);
    assert_eq!(search.finish().stdout, "");
}

#[test]
fn a_secret_is_not_on_the_gateways_disk_while_the_build_runs() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    fs::create_dir(gateway.path("app")).unwrap();
    gateway.write(
        "app/Dockerfile",
        "FROM base\nRUN --mount=type=secret,id=a sleep 600\n",
    );
    gateway.write("key", SECRET);
    let line = "template build app --dockerfile app/Dockerfile --secret id=a,src=key";
    let build = gateway.command(&Vec::from_iter(line.split(' '))).start();
    wait_until("the step runs", || {
        build.stderr_so_far().contains("sleep 600")
    });
    let mut search = Command::new("find");
    search
        .arg(gateway.home())
        .args(["-type", "f", "-size", "-100M"]);
    search.args(["-exec", "grep", "-lF", &STANDARD.encode(SECRET), "{}", "+"]);
    assert_eq!(search.finish().stdout, "");
}

#[test]
fn a_mount_that_cannot_be_made_is_refused_with_its_line() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    for (mount, reason) in [
        ("type=ssh", "a mount of type \"ssh\" is not supported"),
        ("type=bind", "a bind mount needs target=PATH"),
        ("target=/a,sorce=b", "a bind mount has no option \"sorce\""),
        ("target=.", "a mount cannot cover /"),
        ("type=secret,id=a,required", "the secret \"a\" is required"),
        (
            "target=/a,source=../../admin.key",
            "cannot copy from the context",
        ),
    ] {
        fs::create_dir_all(gateway.path("app")).unwrap();
        gateway.write(
            "app/Dockerfile",
            &format!("FROM base\nRUN --mount={mount} true\n"),
        );
        let refused = gateway.attempt("template build app --dockerfile app/Dockerfile");
        assert_contains(&refused.expect_code(1).stderr, &format!("line 2: {reason}"));
    }
}
