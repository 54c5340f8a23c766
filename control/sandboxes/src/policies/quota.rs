//! How much policy one owner may hold: stored by name, and as its sandboxes' own documents.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{PolicyChoice, parsing};
use crate::{Error, Narrowing, Result, Sandbox, Sandboxes};

const MAX_STORED: usize = 1000;
/// For each of the two kinds.
const MAX_SIZE: usize = 256 << 20;
/// A parsed entry takes memory however short its text is.
const ENTRY_SIZE: usize = 64;

/// By owner, the size of the documents that requests under way are about to give to sandboxes.
pub(super) type Reserved = Arc<Mutex<HashMap<String, usize>>>;

/// Keep it until the sandboxes hold the documents.
#[must_use]
pub struct DocumentReservation {
    reserved: Reserved,
    owner: String,
    size: usize,
}

/// What a policy's text counts against its owner.
pub(super) fn size_of(text: &str) -> usize {
    text.len() + ENTRY_SIZE * text.bytes().filter(|byte| *byte == b',').count()
}

/// `others` are the sizes of the owner's other stored policies. Making one smaller always works.
pub(super) fn admit_stored(
    owner: &str,
    others: &[usize],
    replaced: Option<usize>,
    size: usize,
) -> Result<()> {
    const REMEDY: &str = "delete some with `postern policy rm`";
    if replaced.is_none() && others.len() >= MAX_STORED {
        return Err(over_limit(format!(
            "{owner} has {MAX_STORED} stored policies, which is the limit; {REMEDY}"
        )));
    }
    if size > replaced.unwrap_or(0) && size + others.iter().sum::<usize>() > MAX_SIZE {
        return Err(over_limit(format!(
            "the stored policies of {owner} would count more than {} MiB; {REMEDY}",
            MAX_SIZE >> 20
        )));
    }
    Ok(())
}

impl Sandboxes {
    /// Makes room for `count` sandboxes with this policy and narrowing, perhaps in place of those
    /// of `replaced`.
    pub async fn reserve_documents(
        &self,
        owner: &str,
        (policy, narrowing): (Option<&PolicyChoice>, &Narrowing),
        count: usize,
        replaced: Option<&Sandbox>,
    ) -> Result<Option<DocumentReservation>> {
        let policies = &self.host.policies;
        // The operator chose that one.
        let default = policies.default_choice();
        let documents_of = |policy: Option<&PolicyChoice>, narrowing: &Narrowing| {
            let choices = policy
                .into_iter()
                .chain(&narrowing.policy)
                .chain(&narrowing.inherited);
            let own = choices.filter(|choice| **choice != default);
            Vec::from_iter(own.filter_map(PolicyChoice::text).cloned())
        };
        let held_by = |sandbox: &Sandbox| {
            let status = sandbox.status.lock();
            documents_of(Some(&status.policy), &status.settings.narrowing)
        };
        let wanted = documents_of(policy, narrowing);
        if wanted.is_empty() {
            return Ok(None);
        }
        let size = total_size(owner, wanted).await?.saturating_mul(count);
        let freed = total_size(owner, replaced.map(held_by).unwrap_or_default()).await?;
        if size <= freed {
            return Ok(None);
        }
        // Before the sandboxes are counted, so that no document is missed in both places.
        let (reservation, reserved) =
            DocumentReservation::new(&policies.reserved, owner, size - freed);
        let mut sandboxes = self.list();
        sandboxes.retain(|sandbox| sandbox.owner == owner);
        let held = sandboxes
            .iter()
            .flat_map(|sandbox| held_by(sandbox))
            .collect();
        if reserved + total_size(owner, held).await? > MAX_SIZE {
            return Err(over_limit(format!(
                "the policy documents of the sandboxes of {owner} would count more than {} MiB; \
                 store the policy once with `postern policy set` and give its name, or kill some",
                MAX_SIZE >> 20
            )));
        }
        Ok(Some(reservation))
    }
}

async fn total_size(owner: &str, texts: Vec<Arc<str>>) -> Result<usize> {
    // Counting is quick, so only one text's length decides which queue it takes.
    let longest = texts.iter().map(|text| text.len()).max().unwrap_or(0);
    parsing::in_turn(owner, longest, move || {
        texts.iter().map(|text| size_of(text)).sum()
    })
    .await
}

impl DocumentReservation {
    /// Also returns all that the owner has reserved now.
    fn new(reserved: &Reserved, owner: &str, size: usize) -> (DocumentReservation, usize) {
        let mut by_owner = reserved.lock();
        let total = by_owner.entry(owner.to_owned()).or_default();
        *total += size;
        let reservation = DocumentReservation {
            reserved: reserved.clone(),
            owner: owner.to_owned(),
            size,
        };
        (reservation, *total)
    }
}

impl Drop for DocumentReservation {
    fn drop(&mut self) {
        let mut by_owner = self.reserved.lock();
        if let Some(total) = by_owner.get_mut(&self.owner) {
            *total -= self.size;
            if *total == 0 {
                by_owner.remove(&self.owner);
            }
        }
    }
}

fn over_limit(message: String) -> Error {
    Error::OverLimit {
        code: "cap_reached",
        message,
    }
}
