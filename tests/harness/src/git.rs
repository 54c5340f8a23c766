//! A git server: `git http-backend` behind an origin.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use tempfile::TempDir;

use crate::body::{self, Body};
use crate::{Origin, World};

/// Serves `acme/app` and `acme/other`, each with one commit on `main`, to anyone who may push.
pub struct GitServer {
    pub origin: Origin,
    root: TempDir,
}

impl World {
    /// With `authorization`, it answers 401 unless that is the header's value.
    pub fn git_server(&self, name: &str, authorization: Option<&'static str>) -> Result<GitServer> {
        let root = TempDir::new_in(self.dir())?;
        for repository in ["acme/app.git", "acme/other.git"] {
            let script = "git init -q --bare -b main $0 && cd $0 \
                && git config http.receivepack true && git config receive.advertisePushOptions true \
                && blob=$(echo hello | git hash-object -w --stdin) \
                && tree=$(printf '100644 blob %s\\tREADME\\n' $blob | git mktree) \
                && git branch main $(git -c user.name=t -c user.email=t commit-tree -m first $tree)";
            let mut setup = Command::new("sh");
            ensure!(
                setup
                    .args(["-c", script, repository])
                    .current_dir(&root)
                    .status()?
                    .success()
            );
        }
        let folder = root.path().to_owned();
        let origin = self.https(name).serve(move |request| {
            let offered = request.headers().get_all("authorization");
            let is_known = authorization.is_none_or(|wanted| offered.iter().eq([wanted]));
            let folder = folder.clone();
            async move {
                let (status, text) = match is_known {
                    true => match run_backend(folder, request).await {
                        Ok(response) => return response,
                        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
                    },
                    false => (StatusCode::UNAUTHORIZED, "who are you?".into()),
                };
                let response = Response::builder()
                    .status(status)
                    .header("www-authenticate", "Basic");
                response.body(body::full(text)).expect("valid headers")
            }
        })?;
        Ok(GitServer { origin, root })
    }
}

impl GitServer {
    /// The short names of the refs of `acme/app`.
    pub fn refs(&self) -> Result<Vec<String>> {
        let listing = self.git("for-each-ref --format=%(refname:short)")?;
        Ok(listing.lines().map(String::from).collect())
    }

    /// Runs git in `acme/app`.
    pub fn git(&self, arguments: &str) -> Result<String> {
        let mut git = Command::new("git");
        let output = git
            .args(arguments.split(' '))
            .current_dir(self.root.path().join("acme/app.git"))
            .output()?;
        ensure!(output.status.success(), "git {arguments} failed");
        Ok(String::from_utf8(output.stdout)?)
    }
}

async fn run_backend(root: PathBuf, request: Request<Body>) -> Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let input = tempfile::NamedTempFile::new()?;
    std::fs::write(&input, body.collect().await?.to_bytes())?;
    let mut backend = backend(&root, &head);
    backend.stdin(input.reopen()?).stderr(Stdio::inherit());
    let output = tokio::task::spawn_blocking(move || backend.output())
        .await??
        .stdout;
    let end = output
        .windows(4)
        .position(|four| four == b"\r\n\r\n")
        .context("no CGI head")?;
    let mut response = Response::builder();
    for line in str::from_utf8(&output[..end])?.lines() {
        response = match line.split_once(": ").context("a bad CGI header")? {
            ("Status", status) => response.status(&status[..3]),
            (name, value) => response.header(name, value),
        };
    }
    Ok(response.body(body::full(output[end + 4..].to_vec()))?)
}

fn backend(root: &Path, head: &http::request::Parts) -> Command {
    let mut backend = Command::new("git");
    backend
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .env("GIT_HTTP_EXPORT_ALL", "1");
    backend
        .env("REQUEST_METHOD", head.method.as_str())
        .env("PATH_INFO", head.uri.path());
    backend.env("QUERY_STRING", head.uri.query().unwrap_or_default());
    for (header, variable) in [
        ("content-type", "CONTENT_TYPE"),
        ("content-encoding", "HTTP_CONTENT_ENCODING"),
        ("git-protocol", "HTTP_GIT_PROTOCOL"),
    ] {
        let value = head
            .headers
            .get(header)
            .and_then(|value| value.to_str().ok());
        backend.envs(value.map(|value| (variable, value)));
    }
    backend
}
