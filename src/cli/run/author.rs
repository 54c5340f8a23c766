//! Whose name a run's commits carry.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::git::{Repository, identity_settings};

pub struct Author {
    name: String,
    email: String,
}

impl Author {
    /// The user. Git would refuse to commit for one who has not told it their name.
    pub fn of(repository: &Repository) -> Result<Author> {
        let settings = repository.settings()?;
        let setting = |key, default: &str| settings.get(key).unwrap_or(default).to_owned();
        Ok(Author {
            name: setting("user.name", "Postern"),
            email: setting("user.email", "postern@localhost"),
        })
    }

    /// For the agent's `~/.gitconfig`.
    pub fn settings(&self) -> String {
        identity_settings(Some(&self.name), Some(&self.email))
    }

    /// For Postern's own commits, which do without the agent's home.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::new();
        for role in ["AUTHOR", "COMMITTER"] {
            variables.insert(format!("GIT_{role}_NAME"), self.name.clone());
            variables.insert(format!("GIT_{role}_EMAIL"), self.email.clone());
        }
        variables
    }
}
