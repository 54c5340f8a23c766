//! Real frameworks, with no settings for the gateway.

use std::process::Command;

use super::{Fixture, in_each_browser, start_app, tests_folder};
use crate::support::{Gateway, Run, tool, wait_until};

/// Vite and what it needs, below tests/node_modules.
const VITE: &str = "vite rolldown @rolldown @oxc-project lightningcss* detect-libc picomatch \
                    postcss nanoid picocolors source-map-js tinyglobby fdir";
const PROJECT: &str = r#"
    echo '<h1 id="title"></h1><script type="module" src="/main.js"></script>' > index.html
    echo 'export default "First"' > title.js
    echo 'import first from "./title.js"
          const show = (text) => { document.querySelector("h1").textContent = text }
          show(first)
          import.meta.hot.accept("./title.js", (title) => show(title.default))' > main.js"#;

/// As `startproject` makes it on port 8000, and open to every host on 8001.
const DJANGO: &str = r#"
    set -e
    cd "$(mktemp -d)"
    "$0" -m django startproject site1 .
    "$0" manage.py migrate
    DJANGO_SUPERUSER_PASSWORD=made-up "$0" manage.py createsuperuser --noinput --username ann --email ''
    printf 'from site1.settings import *\nALLOWED_HOSTS = ["*"]\n' > anyhost.py
    "$0" -u manage.py runserver --noreload 8000 &
    "$0" -u manage.py runserver --noreload 8001 --settings anyhost"#;

in_each_browser!(
    stock_vite_reloads_hot_and_comes_back_from_a_freeze,
    a_link_gets_past_a_workbox_service_worker,
    django_takes_its_own_login_form,
);

fn stock_vite_reloads_hot_and_comes_back_from_a_freeze(fixture: &Fixture) {
    let mut gateway = Gateway::start(&fixture.world);
    gateway.run("create --name dev");
    let archive = gateway.path("vite.tar");
    let mut pack = Command::new("sh");
    pack.args(["-c", &format!("tar -cf \"$0\" {VITE}")])
        .arg(&archive);
    pack.current_dir(tests_folder().join("node_modules"))
        .succeed();
    let unpack = format!("mkdir -p app/node_modules && cd app && tar -xC node_modules{PROJECT}");
    let mut unpack = gateway.shell("dev", &unpack);
    unpack
        .start_with(&std::fs::read(archive).unwrap())
        .finish()
        .expect_code(0);
    gateway.detach(
        "dev",
        &[
            "sh",
            "-c",
            "cd app && exec node node_modules/vite/bin/vite.js",
        ],
    );

    let hostile = "ln -s \"$(command -v python3)\" '<img src=x>' && exec './<img src=x>' -m http.server -b ::1";
    gateway.detach("dev", &["sh", "-c", hostile]);

    // Vite binds to loopback alone.
    let (closed, token) = (gateway.port_host("dev", 4000), gateway.run("token dev"));
    let token = ("postern-traffic-token", token.as_str());
    wait_until("both are listed", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        let listing = gateway.get(&closed, "/", &[token]).body;
        listing.contains(r#""port":5173"#) && listing.contains(r#""port":8000"#)
    });
    assert_eq!(
        gateway
            .get(&gateway.port_host("dev", 8000), "/", &[token])
            .status,
        200
    );
    fixture.play(&gateway, "vite.js", &[]);

    // Under any other domain it also refuses the host name.
    gateway.stop();
    let mut up = gateway.up_command();
    up.args(fixture.tls_flags())
        .args(["--wake-page-after", "1ms"]);
    gateway.up_as(up);
    fixture.play(&gateway, "vite.js", &["--slow-wake"]);
}

fn a_link_gets_past_a_workbox_service_worker(fixture: &Fixture) {
    fixture.at_both_domains(|gateway| {
        let _app = start_app(gateway, "offline", &[]);
        fixture.play(gateway, "workbox.js", &[]);
        gateway.run("kill offline");
    });
}

fn django_takes_its_own_login_form(fixture: &Fixture) {
    fixture.at_both_domains(|gateway| {
        let mut guard = gateway.command(&["guard", "--name", "django", "--read"]);
        guard.arg(tool("python")).args(["--", "sh", "-c", DJANGO]);
        let mut servers = guard.arg(tool("python/bin/python")).start();
        wait_until("both listen", || {
            assert!(servers.is_running(), "{}", servers.stderr_so_far());
            servers.stdout_so_far().matches("Quit the server").count() == 2
        });
        fixture.play(gateway, "django.js", &["8000", "8001"]);
        gateway.run("kill django");
    });
}
