//! The pages that a person sees in place of an application. Only the waiting page has a script.

use std::fmt::{self, Display, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{CONTENT_SECURITY_POLICY, REFERRER_POLICY};
use http::{Method, StatusCode};
use pingora_http::RequestHeader;
use ring::digest::{SHA256, digest};

use crate::Listener;
use crate::browser::{Site, is_framed};
use crate::refusal::Refusal;
use crate::reply::Reply;

const STYLE: &str = include_str!("page.css");
/// A `refresh` to an address with a fragment only scrolls.
const RELOAD: &str = "setTimeout(() => location.reload(), 1000)";
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'";

#[derive(Default)]
struct Page {
    title: String,
    /// HTML.
    content: String,
    footer: String,
    /// The value of a `refresh` directive.
    refresh: Option<String>,
    /// Further directives for its content security policy.
    policy: String,
}

/// Text that stays text in an element or a quoted attribute.
struct Text<'text>(&'text str);

impl Display for Text<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(formatter, "&#{};", u32::from(character)),
            _ if character.is_control() => formatter.write_char(char::REPLACEMENT_CHARACTER),
            _ => formatter.write_char(character),
        })
    }
}

impl Page {
    fn new(title: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            content: content.into(),
            ..Self::default()
        }
    }

    fn into_reply(self, status: StatusCode) -> Reply {
        let (title, content, footer) = (Text(&self.title), self.content, Text(&self.footer));
        let refresh = self.refresh.map_or_else(String::new, |refresh| {
            let refresh = Text(&refresh);
            format!("<meta http-equiv=\"refresh\" content=\"{refresh}\">")
        });
        let html = format!(
            "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\
             <meta name=\"viewport\" content=\"width=device-width\">{refresh}\
             <title>{title}</title><style>\n{STYLE}</style>\n\
             <main><h1>{title}</h1>{content}<footer>Postern{footer}</footer></main></html>\n"
        );
        Reply::new(status)
            .with(CONTENT_SECURITY_POLICY, format!("{POLICY}{}", self.policy))
            // The page's own URL may hold a link.
            .with(REFERRER_POLICY, "strict-origin")
            .with_body("text/html; charset=utf-8", html)
    }
}

/// Loads `images`, and only then goes on to `url`. A frame that hides its referrer is known only
/// to the browser, which `framers` tell where the page may do that.
pub(crate) fn arrival(url: &str, images: &[String], framers: &str) -> Reply {
    let mut content = format!("<p><a href=\"{}\">Continue</a></p>", Text(url));
    for image in images {
        let _ = write!(content, "<img hidden alt=\"\" src=\"{}\">", Text(image));
    }
    let page = Page {
        refresh: Some(format!("0;url={url}")),
        policy: format!("; img-src *; frame-ancestors 'self'{framers}"),
        ..Page::new("Opening the preview", content)
    };
    page.into_reply(StatusCode::OK)
}

pub(crate) fn refusal(why: &Refusal, request: &RequestHeader, site: Option<Site<'_>>) -> Reply {
    let status = why.status();
    let mut page = site
        .and_then(|site| explain(why, request, site))
        .unwrap_or_else(|| {
            let title = status.canonical_reason().unwrap_or_default();
            let title = if *why == Refusal::Mistyped {
                "This address is mistyped"
            } else {
                title
            };
            Page::new(title, format!("<p>{}.</p>", Text(&why.to_string())))
        });
    if let Some(target) = site.map(|site| site.target) {
        page.footer = format!(" · sandbox {} · port {}", target.id, target.port);
    }
    let _ = write!(page.footer, " · {}", status.as_u16());
    page.into_reply(status)
}

fn explain(why: &Refusal, request: &RequestHeader, site: Site<'_>) -> Option<Page> {
    let (id, port) = (Text(&site.target.id), site.target.port);
    let new_link =
        format!("<p>Its owner can make a link with:</p><pre>postern url {id} {port}</pre>");
    let is_framed = is_framed(&request.headers);
    Some(match why {
        Refusal::TrafficToken if is_framed => Page::new(
            "This preview is private",
            "<p>The frame has no cookie from a current link. If it has just opened one, your \
             browser blocks cookies in frames: allow them for this site, or open the link in a \
             tab of its own.</p>",
        ),
        Refusal::TrafficToken => Page::new(
            "This preview is private",
            format!(
                "<p>You need a link to open it. If you had one, it has expired or been revoked, \
                 or your browser blocks this site's cookies.</p>{new_link}"
            ),
        ),
        Refusal::LinkExpired => Page::new(
            "This link has expired",
            format!("<p>Links last for a limited time. The sandbox is still there.</p>{new_link}"),
        ),
        Refusal::BadLink => Page::new(
            "This link does not work",
            format!("<p>It was cut short, is for another port, or has been revoked.</p>{new_link}"),
        ),
        Refusal::OtherSite if is_framed => Page::new(
            "This preview cannot be shown here",
            "<p>A private preview appears only in sites that the gateway names with \
             <code>--frame-ancestor</code>, and the frame must start from a link.</p>",
        ),
        Refusal::OtherSite if request.method == Method::GET && !site.target.on_api_host => {
            let path = request.uri.path_and_query().map_or("/", |it| it.as_str());
            let url = site.url_of(request);
            let content = format!(
                "<p>Another page sent you to this private preview. Go on only if you meant to \
                 open:</p><pre>{}</pre><p><a class=\"button\" href=\"{}\">Open it</a></p>",
                Text(path),
                Text(&url),
            );
            Page {
                policy: "; frame-ancestors 'none'".into(),
                ..Page::new("Open this preview?", content)
            }
        }
        Refusal::NotFound => Page::new(
            "There is no such sandbox",
            "<p>The sandbox was not found. It has been deleted, or the address is mistyped.</p>",
        ),
        Refusal::Paused => Page::new(
            "This sandbox is paused",
            format!(
                "<p>Visits do not wake it. Its owner can, with:</p><pre>postern wake {id}</pre>"
            ),
        ),
        Refusal::StillWaking => {
            let hash = BASE64_STANDARD.encode(digest(&SHA256, RELOAD.as_bytes()));
            let content = format!(
                "<p>This page goes on by itself as soon as the sandbox is up.</p>\
                 <progress aria-label=\"Waking\"></progress><script>{RELOAD}</script>\
                 <noscript><meta http-equiv=\"refresh\" content=\"1\"></noscript>"
            );
            Page {
                policy: format!("; script-src 'sha256-{hash}'"),
                ..Page::new("Waking the sandbox", content)
            }
        }
        Refusal::OverLimit(_) => Page::new(
            "This sandbox cannot wake now",
            "<p>Its owner has reached a limit of this gateway's, and nothing is asked of you. \
             Tell them, and reload once they have made room. They can see which limit with:</p>\
             <pre>postern usage</pre>",
        ),
        Refusal::Interrupted => Page::new(
            "The sandbox went to sleep",
            "<p>It was frozen or stopped before it answered. Reload to wake it. If you had sent a \
             form, see first whether that arrived.</p>",
        ),
        Refusal::BadAnswer => Page::new(
            format!("The server on port {port} gave no answer"),
            "<p>It closed the connection, or does not speak HTTP. It may be restarting, so reload \
             in a moment.</p>",
        ),
        Refusal::Unreachable(_) | Refusal::Busy | Refusal::WokenTooOften(_) => Page::new(
            "The sandbox is busy",
            format!("<p>{}.</p>", Text(&why.to_string())),
        ),
        Refusal::WakeFailed(_) => Page::new(
            "The sandbox could not be woken",
            format!(
                "<p>Reload to try again. Its owner can see the cause with:</p><pre>postern wake {id}</pre>"
            ),
        ),
        Refusal::PortClosed(_, listeners) => Page::new(
            format!("Nothing is listening on port {port}"),
            "<p>The sandbox is running but the port is not open. Start a server on it and \
             reload.</p>"
                .to_owned()
                + &listeners
                    .as_deref()
                    .map_or_else(String::new, |all| list(all, site)),
        ),
        _ => return None,
    })
}

fn list(listeners: &[Listener], site: Site<'_>) -> String {
    if listeners.is_empty() {
        return "<p>No other port is open either.</p>".into();
    }
    let has_names = listeners.iter().any(|listener| listener.process.is_some());
    let program = if has_names { "Program" } else { "" };
    let mut html = format!(
        "<p>These ports are open:</p>\
         <table><tr><th>Port</th><th>Address</th><th>{program}</th></tr>"
    );
    for listener in listeners {
        let Listener { port, address, .. } = listener;
        let cell = if site.opened.is_none_or(|opened| opened.contains(port)) {
            format!("<a href=\"{}/\">{port}</a>", Text(&site.origin(*port)))
        } else {
            format!("{port}, which needs another link")
        };
        let _ = write!(
            html,
            "<tr><td>{cell}</td><td>{address}</td><td><bdi>{}</bdi></td></tr>",
            Text(listener.process.as_deref().unwrap_or_default()),
        );
    }
    html + "</table>"
}
