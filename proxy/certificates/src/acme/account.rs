//! The account that orders are placed under.

use anyhow::{Context, Result};
use instant_acme::{Account, AccountBuilder, Error, Identifier, NewAccount, NewOrder, Order};

use super::Renewer;
use super::state::Registration;

const NO_SUCH_ACCOUNT: &str = "urn:ietf:params:acme:error:accountDoesNotExist";

impl Renewer {
    /// Registers first, if the authority does not know us.
    pub(super) async fn place_order(&self) -> Result<Order> {
        let names = self.served.names.iter().cloned();
        let identifiers: Vec<_> = names.map(Identifier::Dns).collect();
        let order = NewOrder::new(&identifiers);
        if let Some(known) = self.state.account(&self.directory)? {
            let placed = async { Ok(self.sign_in(known).await?.new_order(&order).await?) };
            match placed.await {
                Err(error) if is_forgotten(&error) => {
                    tracing::warn!("the authority no longer knows the account; registering again");
                }
                placed => return placed.context("cannot place the order"),
            }
        }
        let account = self.register().await.context("cannot register")?;
        let placed = account.new_order(&order).await;
        placed.context("cannot place the order")
    }

    async fn sign_in(&self, known: Registration) -> Result<Account> {
        let account = self.builder().from_credentials(known.credentials).await?;
        if known.email != self.email {
            let contact = self.contact();
            // A stale address is no reason to let the certificate expire.
            match account.update_contacts(contact.as_deref().as_slice()).await {
                Ok(()) => self.state.save_email(&self.directory, self.email.clone())?,
                Err(error) => tracing::warn!("cannot change the ACME account's email: {error}"),
            }
        }
        Ok(account)
    }

    async fn register(&self) -> Result<Account> {
        let contact = self.contact();
        let contact = contact.as_deref();
        let request = NewAccount {
            contact: contact.as_slice(),
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let created = self
            .builder()
            .create(&request, self.directory.clone(), None);
        let (account, credentials) = created.await?;
        let email = self.email.clone();
        let registration = Registration { email, credentials };
        self.state.save_account(&self.directory, registration)?;
        tracing::info!("registered the ACME account {}", account.id());
        Ok(account)
    }

    fn builder(&self) -> AccountBuilder {
        Account::builder_with_http(Box::new(self.transport.clone()))
    }

    fn contact(&self) -> Option<String> {
        self.email.as_ref().map(|email| format!("mailto:{email}"))
    }
}

fn is_forgotten(error: &anyhow::Error) -> bool {
    let Some(Error::Api(problem)) = error.downcast_ref() else {
        return false;
    };
    // RFC 8555 has no error type of its own for a deactivated account.
    let says_so = |detail: &String| detail.to_lowercase().contains("deactivated");
    problem.r#type.as_deref() == Some(NO_SUCH_ACCOUNT)
        || problem.detail.as_ref().is_some_and(says_so)
}
