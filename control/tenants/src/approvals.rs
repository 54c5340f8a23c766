//! What one sandbox has asked people for, and what they have granted it. Stored with its settings,
//! so that a yes takes the request off the list and adds its grant in one write.

use chrono::{DateTime, TimeDelta, Utc};
use postern_broker::Question;
use postern_common::names::new_id;
use postern_common::{Error, Result};
use postern_netpolicy::{GrantEntry, Rules};
use serde::{Deserialize, Serialize};

const MAX_REQUESTS: usize = 32;
const MAX_GRANTS: usize = 256;
/// Only an older request gives way to a new one, which bounds how often a guest can bother anyone.
const MIN_LISTED: TimeDelta = TimeDelta::minutes(10);
/// How long a yes for one use waits for the retry.
const ONCE_LASTS: TimeDelta = TimeDelta::hours(1);
const ID_LENGTH: usize = 10;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Approvals {
    /// Oldest first, as are the grants.
    requests: Vec<ApprovalRequest>,
    grants: Vec<Grant>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ApprovalRequest {
    pub id: String,
    pub asked_at: DateTime<Utc>,
    pub question: Question,
    /// Set by a yes for one use.
    pub approval: Option<Grant>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub id: String,
    /// As under `allow`. Of a yes for one use, the request's target.
    pub entry: String,
    /// The id of the key that gave it.
    pub key: String,
    pub granted_at: DateTime<Utc>,
    pub until: Option<DateTime<Utc>>,
}

impl Grant {
    pub fn new(entry: String, key: &str, lasts: Option<TimeDelta>) -> Grant {
        let granted_at = Utc::now();
        Grant {
            id: short_id(),
            entry,
            key: key.into(),
            granted_at,
            until: lasts.map(|it| granted_at + it),
        }
    }

    fn is_live(&self) -> bool {
        self.until.is_none_or(|until| Utc::now() < until)
    }
}

impl Approvals {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.grants.is_empty()
    }

    pub fn unanswered(&self) -> impl Iterator<Item = &ApprovalRequest> {
        self.requests.iter().filter(|it| it.approval.is_none())
    }

    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|it| it.is_live())
    }

    /// Those that are not used yet.
    pub fn single_approvals(&self) -> impl Iterator<Item = &Grant> {
        self.requests
            .iter()
            .filter_map(|it| it.approval.as_ref())
            .filter(|it| it.is_live())
    }

    /// An entry that cannot be read admits nothing.
    pub fn added_to(&self, rules: Rules) -> Rules {
        let mut grants = self.grants().peekable();
        if grants.peek().is_none() {
            return rules;
        }
        rules.granting(
            grants.filter_map(|it| Some((&*it.id, GrantEntry::parse(&it.entry).ok()?, it.until))),
        )
    }

    /// The request that stands for this question, answered or not.
    pub fn find(&self, question: &Question) -> Option<&ApprovalRequest> {
        let is_live = |it: &&ApprovalRequest| it.approval.as_ref().is_none_or(Grant::is_live);
        self.requests
            .iter()
            .filter(is_live)
            .find(|it| it.question.is_same(question))
    }

    pub fn check_room(&self) -> Result<()> {
        let is_old = |it: &ApprovalRequest| Utc::now() - it.asked_at >= MIN_LISTED;
        if self.unanswered().count() < MAX_REQUESTS || self.unanswered().any(is_old) {
            return Ok(());
        }
        Err(Error::CapReached(format!(
            "{MAX_REQUESTS} requests of this sandbox wait for an answer already"
        )))
    }

    pub fn add_request(&mut self, question: Question) -> Result<String> {
        self.check_room()?;
        self.requests
            .retain(|it| it.approval.as_ref().is_none_or(Grant::is_live));
        if self.unanswered().count() >= MAX_REQUESTS {
            let oldest = self
                .unanswered()
                .min_by_key(|it| it.asked_at)
                .map(|it| it.id.clone());
            self.requests.retain(|it| Some(&it.id) != oldest.as_ref());
        }
        let id = short_id();
        self.requests.push(ApprovalRequest {
            id: id.clone(),
            asked_at: Utc::now(),
            question,
            approval: None,
        });
        Ok(id)
    }

    pub fn remove_request(&mut self, id: &str) -> Result<()> {
        let position = self.position_of(id)?;
        self.requests.remove(position);
        Ok(())
    }

    /// Of the unanswered ones. Returns their ids.
    pub fn remove_requests(&mut self, is_settled: impl Fn(&Question) -> bool) -> Vec<String> {
        let is_removed =
            |it: &mut ApprovalRequest| it.approval.is_none() && is_settled(&it.question);
        Vec::from_iter(self.requests.extract_if(.., is_removed).map(|it| it.id))
    }

    pub fn approve_once(&mut self, id: &str, key: &str) -> Result<Grant> {
        let position = self.position_of(id)?;
        if self.single_approvals().count() >= MAX_REQUESTS {
            return Err(Error::CapReached(format!(
                "the sandbox has {MAX_REQUESTS} approvals that it has not used; `postern policy revoke` ends one"
            )));
        }
        let request = &mut self.requests[position];
        let approval = Grant {
            id: id.into(),
            ..Grant::new(request.question.target.clone(), key, Some(ONCE_LASTS))
        };
        Ok(request.approval.insert(approval).clone())
    }

    pub fn add_grant(&mut self, grant: Grant) -> Result<()> {
        self.grants.retain(Grant::is_live);
        if self.grants.len() >= MAX_GRANTS {
            return Err(Error::CapReached(format!(
                "a sandbox takes {MAX_GRANTS} grants; revoke some, or move them into its policy"
            )));
        }
        self.grants.push(grant);
        Ok(())
    }

    /// Also a yes for one use, by its request's id.
    pub fn remove_grant(&mut self, id: &str) -> Result<Grant> {
        let found = self
            .grants()
            .chain(self.single_approvals())
            .find(|it| it.id == id)
            .cloned();
        let unknown = || {
            Error::NotFound(format!(
                "the sandbox has no grant {id:?}; `postern policy grants` lists them"
            ))
        };
        let found = found.ok_or_else(unknown)?;
        self.grants.retain(|it| it.id != id);
        self.requests.retain(|it| it.id != id);
        Ok(found)
    }

    pub fn no_request(id: &str) -> Error {
        Error::NotFound(format!(
            "no request {id:?} waits; it may be answered, and `postern requests` lists those that are not"
        ))
    }

    fn position_of(&self, id: &str) -> Result<usize> {
        let position = self
            .requests
            .iter()
            .position(|it| it.id == id && it.approval.is_none());
        position.ok_or_else(|| Approvals::no_request(id))
    }
}

fn short_id() -> String {
    new_id()[..ID_LENGTH].to_owned()
}
