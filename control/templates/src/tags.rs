//! Tags: several builds under one name. Each is stored as a template of its own, `NAME:TAG`, and
//! the default one as plain `NAME`.

use std::collections::BTreeSet;

use postern_sandboxes::{Error, Result, check_name, owner_and_name};
use postern_store::TemplateRow;
use ring::digest::{SHA256, digest};

use crate::catalog::{Template, check_own_name};
use crate::variants::Note;
use crate::{Listing, Templates, builtin};

pub const DEFAULT_TAG: &str = "default";
const MAX_TAGS: usize = 100;

pub fn split_tag(name: &str) -> (&str, &str) {
    name.split_once(':').unwrap_or((name, DEFAULT_TAG))
}

/// The stored name of a tag, in place of any that `name` has.
pub fn with_tag(name: &str, tag: &str) -> String {
    match (split_tag(name).0, tag) {
        (plain, DEFAULT_TAG) => plain.to_owned(),
        (plain, tag) => format!("{plain}:{tag}"),
    }
}

/// The built-in template that `name` means, if any.
pub fn builtin_named(name: &str) -> Option<&'static str> {
    builtin::named(name)
}

/// Shaped as a UUID, which E2B's SDKs insist on.
pub fn build_id(fingerprint: &str) -> String {
    let id = hex::encode(digest(&SHA256, fingerprint.as_bytes()).as_ref());
    format!(
        "{}-{}-8{}-8{}-{}",
        &id[..8],
        &id[8..12],
        &id[13..16],
        &id[17..20],
        &id[20..32]
    )
}

/// What counts against the owner's cap on templates: a build with several tags counts once.
pub fn count_builds(listings: &[Listing], owner: &str) -> usize {
    let own = listings
        .iter()
        .filter(|listing| !listing.is_builtin && owner_and_name(&listing.name).0 == owner);
    BTreeSet::from_iter(own.map(|listing| &listing.build_id)).len()
}

pub fn check_tags(name: &str, tags: &[String]) -> Result<()> {
    check_own_name(name)?;
    if !(1..=MAX_TAGS).contains(&tags.len()) {
        return Err(Error::Invalid(format!("give 1 to {MAX_TAGS} tags")));
    }
    tags.iter().try_for_each(|tag| check_name("tag", tag))
}

impl Templates {
    /// Every tag of the template that `name` is a tag of.
    pub async fn tags(&self, name: &str) -> Result<Vec<Listing>> {
        let plain = split_tag(name).0;
        let plain = builtin::named(owner_and_name(plain).1).unwrap_or(plain);
        let mut all = self.list().await?;
        all.retain(|listing| split_tag(&listing.name).0 == plain);
        Ok(all)
    }

    /// Points `tags` at the build that `name` means, and returns its id.
    pub async fn assign_tags(&self, name: &str, tags: &[String]) -> Result<String> {
        check_tags(name, tags)?;
        let names = Vec::from_iter(tags.iter().map(|tag| with_tag(name, tag)));
        self.check_tag_count(name, names.clone()).await?;
        let source = self.find(name).await?;
        self.check_definition_bytes(&names, &source.row("")?)
            .await?;
        for name in names.into_iter().filter(|name| *name != source.name) {
            let row = TemplateRow {
                name,
                ..source.row("")?
            };
            self.host.name_version(&row, &source.version).await?;
        }
        self.share_boots(&source, tags).await?;
        Ok(build_id(&source.fingerprint))
    }

    /// Gives tags that point at `source` its boots in its own size.
    pub(crate) async fn share_boots(&self, source: &Template, tags: &[String]) -> Result<()> {
        let mut boots = self.host.store.templates(Some(&source.name)).await?;
        boots.retain(|it| it.row.fingerprint == source.fingerprint && Note::is_own_boot(&it.row));
        let names = tags.iter().map(|tag| with_tag(&source.name, tag));
        for name in names.filter(|name| *name != source.name) {
            for boot in &boots {
                let row = TemplateRow {
                    name: name.clone(),
                    ..boot.row.clone()
                };
                self.host.name_version(&row, &boot.version).await?;
            }
        }
        Ok(())
    }

    /// Whether the template `name` can have these stored names beside its present ones.
    pub(crate) async fn check_tag_count(&self, name: &str, more: Vec<String>) -> Result<()> {
        let existing = self.tags(name).await?.into_iter().map(|it| it.name);
        if BTreeSet::from_iter(existing.chain(more)).len() > MAX_TAGS {
            return Err(Error::Invalid(format!(
                "a template has at most {MAX_TAGS} tags; remove some"
            )));
        }
        Ok(())
    }
}
