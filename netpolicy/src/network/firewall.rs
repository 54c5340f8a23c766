//! Keeps the kernel's table in step with a sandbox's rules and the addresses handed out to it.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use arc_swap::ArcSwap;
use chrono::Utc;
use netlink_sys::Socket;
use parking_lot::Mutex;

use super::error::{NetworkError, cannot};
use super::names::{Names, SavedNames};
use super::namespace::Namespace;
use super::openings::{self, Opening};
use super::{nft, ruleset};
use crate::{Hostname, KernelPlan, Rules};

pub(crate) struct Firewall {
    rules: ArcSwap<Rules>,
    names: Mutex<Names>,
    /// Held across each change, so that a reload cannot lose an address that is being handed
    /// out, nor an answer be released under rules that were replaced. `None` once closed.
    table: Arc<tokio::sync::Mutex<Option<Table>>>,
}

struct Table {
    socket: Socket,
    openings: BTreeSet<Opening>,
}

/// The right to hand out addresses. The rules do not change while it is held.
pub(crate) struct Admission<'a> {
    firewall: &'a Firewall,
    table: tokio::sync::MutexGuard<'a, Option<Table>>,
}

impl Firewall {
    /// Installs the rules in the namespace of the calling thread. `plan` is theirs, unless the
    /// namespace has it already.
    pub(super) fn install(
        rules: Arc<Rules>,
        plan: Option<&KernelPlan>,
        saved: SavedNames,
    ) -> Result<Firewall, NetworkError> {
        let names = Names::restore(saved)?;
        let openings = openings_of(&names, &rules);
        if let Some(plan) = plan {
            commit_plan(plan)?;
        }
        let socket = openings::connect().map_err(cannot("reach nftables"))?;
        openings::fill(&socket, &openings).map_err(cannot("admit the saved addresses"))?;
        Ok(Firewall {
            rules: ArcSwap::new(rules),
            names: Mutex::new(names),
            table: Arc::new(Some(Table { socket, openings }).into()),
        })
    }

    /// On an error the old rules stay in force.
    pub(super) async fn replace(
        self: &Arc<Self>,
        namespace: &Namespace,
        rules: Arc<Rules>,
    ) -> Result<(), NetworkError> {
        // The lock goes with the work, which ends as a whole even if the caller stops waiting.
        let mut table = self.table.clone().lock_owned().await;
        let firewall = self.clone();
        let mut replace = move || {
            let table = table.as_mut().ok_or(NetworkError::Closed)?;
            let openings = openings_of(&firewall.names.lock(), &rules);
            commit(&rules, &openings)?;
            table.openings = openings;
            firewall.rules.store(rules.clone());
            Ok(())
        };
        let replaced = namespace.run(move || Ok(replace())).await;
        replaced.map_err(cannot("enter the sandbox's network namespace"))?
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.load_full()
    }

    pub async fn admission(&self) -> Admission<'_> {
        Admission {
            firewall: self,
            table: self.table.lock().await,
        }
    }

    /// Counts as handing the addresses out again, if that would change nothing but their age.
    pub fn renew(&self, name: &Hostname, addresses: &[IpAddr]) -> bool {
        let mut names = self.names.lock();
        let mut addresses = addresses.iter().map(IpAddr::to_canonical);
        addresses.all(|address| names.renew(address, name))
    }

    pub(super) fn names_for(&self, address: IpAddr) -> Vec<Hostname> {
        self.names.lock().of(address.to_canonical())
    }

    pub(super) fn saved_names(&self) -> SavedNames {
        self.names.lock().save()
    }

    /// Blocks: closing a netfilter socket can wait for the kernel to finish freeing old rules.
    pub(super) fn close(&self) {
        self.table.blocking_lock().take();
    }
}

impl Admission<'_> {
    pub fn rules(&self) -> Arc<Rules> {
        self.firewall.rules()
    }

    pub fn admit_stand_in(&mut self, name: &Hostname) -> io::Result<Ipv4Addr> {
        let address = self.firewall.names.lock().stand_in_for(name);
        self.admit(name, &[address.into()]).map(|()| address)
    }

    /// Opens the name's ports at these addresses. The kernel admits them on return.
    pub fn admit(&mut self, name: &Hostname, addresses: &[IpAddr]) -> io::Result<()> {
        let ports = self.rules().ports_for(name, Utc::now());
        let table = self.table.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let (mut remove, mut add) = (BTreeSet::new(), BTreeSet::new());
        let mut names = self.firewall.names.lock();
        for address in addresses.iter().map(IpAddr::to_canonical) {
            for forgotten in names.insert(address, name) {
                remove.extend(table.openings.range(Opening::span(forgotten)));
            }
            add.extend(Opening::all_for(address, &ports));
        }
        drop(names);
        // An address may have been forgotten to make room for another of the same answer.
        remove.retain(|opening| !add.contains(opening));
        add.retain(|opening| !table.openings.contains(opening));

        openings::change(&table.socket, &remove, &add)?;
        for opening in &remove {
            table.openings.remove(opening);
        }
        table.openings.extend(add);
        Ok(())
    }
}

fn openings_of(names: &Names, rules: &Rules) -> BTreeSet<Opening> {
    let now = Utc::now();
    names
        .pairs()
        .flat_map(|(address, name)| Opening::all_for(address, &rules.ports_for(name, now)))
        .collect()
}

/// Without openings: a wake waits for this, and `nft` is slow to read many addresses.
pub(super) fn commit_plan(plan: &KernelPlan) -> Result<(), NetworkError> {
    nft::commit(&ruleset::compile(plan, &BTreeSet::new()))
}

fn commit(rules: &Rules, openings: &BTreeSet<Opening>) -> Result<(), NetworkError> {
    nft::commit(&ruleset::compile(&rules.kernel_plan(Utc::now()), openings))
}
