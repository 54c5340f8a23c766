//! The console's files, embedded in the binary. They hold nothing secret, so they need no key.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use axum::extract::Path;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};

use crate::{ApiError, Reply};

macro_rules! embedded {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../../../console/", $name)))),*]
    };
}

const PAGE: &str = include_str!("../../../../console/index.html");
const FILES: &[(&str, &str)] = embedded![
    "icon.svg",
    "lib/api.js",
    "lib/dom.js",
    "lib/format.js",
    "lib/key.js",
    "lib/live.js",
    "lib/types.js",
    "main.js",
    "pages/audit.js",
    "pages/frame.js",
    "pages/hosts.js",
    "pages/keys.js",
    "pages/network.js",
    "pages/nodes.js",
    "pages/peers.js",
    "pages/policies.js",
    "pages/requests.js",
    "pages/sandbox.js",
    "pages/sandboxes.js",
    "pages/secrets.js",
    "pages/sign-in.js",
    "pages/templates.js",
    "pages/usage.js",
    "pages/volumes.js",
    "policy/allow.js",
    "policy/code-area.js",
    "policy/decisions.js",
    "policy/editor.js",
    "policy/feed.js",
    "policy/findings.js",
    "policy/in-force.js",
    "policy/revisions.js",
    "policy/subject.js",
    "policy/yaml.js",
    "sandbox/actions.js",
    "sandbox/deadlines.js",
    "sandbox/details.js",
    "sandbox/jobs.js",
    "sandbox/lanes.js",
    "sandbox/metrics.js",
    "sandbox/ports.js",
    "sandbox/terminal.js",
    "sandbox/versions.js",
    "styles/base.css",
    "styles/frame.css",
    "styles/policy.css",
    "styles/sandbox.css",
    "styles/widgets.css",
    "ui/chart.js",
    "ui/dialog.js",
    "ui/icons.js",
    "ui/listing.js",
    "ui/toast.js",
    "ui/widgets.js",
    "vendor/addon-fit.LICENSE",
    "vendor/addon-fit.mjs",
    "vendor/xterm.LICENSE",
    "vendor/xterm.css",
    "vendor/xterm.mjs",
];

/// Inline styles are for xterm.js, which writes its own. With Trusted Types required and no policy
/// for them, no string can become markup, and so none can become a style either.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; \
    style-src 'self' 'unsafe-inline'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
    form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

/// Previews are often served from the same site, so they are kept out of its windows and process.
const PROTECTIONS: [(&str, &str); 7] = [
    ("content-security-policy", CONTENT_SECURITY_POLICY),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("origin-agent-cluster", "?1"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

/// One for all the files, which change together.
static ENTITY_TAG: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = DefaultHasher::new();
    (PAGE, FILES, PROTECTIONS).hash(&mut hasher);
    format!("\"{:016x}\"", hasher.finish())
});

/// Relative, like every URL in the page, so that it works under a load balancer's path.
pub(super) async fn from_root() -> Redirect {
    Redirect::temporary("console")
}

pub(super) async fn from_folder() -> Redirect {
    Redirect::temporary("../console")
}

pub(super) async fn page(request: HeaderMap) -> Response {
    serve("text/html; charset=utf-8", PAGE, &request)
}

pub(super) async fn file(Path(wanted): Path<String>, request: HeaderMap) -> Reply<Response> {
    let found = FILES.iter().find(|(name, _)| *name == wanted);
    let absent = || ApiError::new(StatusCode::NOT_FOUND, "the console has no such file");
    let (name, text) = found.ok_or_else(absent)?;
    let content_type = match name.rsplit('.').next() {
        Some("js" | "mjs") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    Ok(serve(content_type, text, &request))
}

fn serve(content_type: &str, text: &'static str, request: &HeaderMap) -> Response {
    let protections = PROTECTIONS.map(|(name, value)| (HeaderName::from_static(name), value));
    let caching = [
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, ENTITY_TAG.as_str()),
    ];
    let held = request.get(header::IF_NONE_MATCH);
    if held.is_some_and(|tag| *tag == *ENTITY_TAG) {
        return (StatusCode::NOT_MODIFIED, protections, caching).into_response();
    }
    let content_type = [(header::CONTENT_TYPE, content_type)];
    (protections, caching, content_type, text).into_response()
}
