//! The policy language: from a file as someone saved it to a checked [`Policy`].

mod calls;
mod credential;
mod document;
mod encoding;
mod endpoint;
mod error;
mod fields;
mod file;
mod git_access;
pub(crate) mod glob;
mod grant;
mod index;
mod json;
mod limits;
mod loader;
mod name_glob;
mod overlap;
mod parameters;
mod path;
mod policy;
mod ports;
mod presets;
mod quantity;
mod read_credential;
mod read_rule;
mod rule;
mod stored;
mod write;
mod yaml;

pub(crate) use calls::Calls;
pub use credential::{
    Aws, Credential, CredentialKind, GrantType, OAuth2, PLACEHOLDER, SECRET_SLOT, TokenUrl,
};
pub use endpoint::NamePattern;
pub(crate) use endpoint::{Endpoint, HostPattern};
pub use error::{Origin, PolicyError, Position};
pub(crate) use file::Test;
pub(crate) use git_access::GitAccess;
pub use grant::GrantEntry;
pub(crate) use index::{Bucket, Index};
pub(crate) use limits::MAX_LIST;
pub(crate) use path::{PathPattern, Readings};
pub use policy::Policy;
pub(crate) use ports::Ports;
pub(crate) use quantity::{format_instant, format_size};
pub(crate) use read_credential::RESERVED_HEADERS;
pub(crate) use rule::{Action, METHODS, Mode, Rule, Terms};
