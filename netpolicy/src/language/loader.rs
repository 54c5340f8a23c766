//! Joins a file with all that it includes, and checks what spans files.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::credential::Credential;
use super::error::{Origin, PolicyError, Problem};
use super::file::{File, StatedLimits, too_many_rules};
use super::limits::{MAX_BYTES, MAX_FILES, MAX_GLOBS, MAX_INCLUDE_DEPTH, MAX_RULES};
use super::parameters::Arguments;
use super::presets::{BuiltIn, PRESETS, PROVIDERS};
use super::rule::{Action, NO_CREDENTIAL, Rule};
use super::yaml::Node;
use super::{HostPattern, Index, Mode, Policy, encoding, overlap};
use crate::text::{did_you_mean, printable, quoted};

pub(super) struct Source<'a> {
    name: Arc<str>,
    bytes: std::borrow::Cow<'a, [u8]>,
    identity: Identity,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Identity {
    /// Given by a caller, for whom no path may be read.
    Document,
    BuiltIn(Arc<str>),
    /// With links resolved, so that no cycle hides behind one.
    File(PathBuf),
}

/// How one file takes in another.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Preset,
    /// With arguments, so that it can be taken in more than once.
    Provider,
}

impl Kind {
    fn files(self) -> BuiltIn {
        match self {
            Kind::Preset => PRESETS,
            Kind::Provider => PROVIDERS,
        }
    }

    fn unknown(self, name: &str) -> Problem {
        let BuiltIn { noun, names, .. } = self.files();
        let listed = names.join(", ");
        let all = format!("the {noun}s are {listed}; a file starts with `./`");
        let help = did_you_mean(name, names.iter().copied()).unwrap_or(all);
        Problem::new(format!("unknown {noun} {}", quoted(name))).help(help)
    }
}

#[derive(Default)]
struct Loader {
    /// The includes that lead to the current file.
    chain: Vec<(Identity, Arc<str>)>,
    seen: HashSet<Identity>,
    texts: HashMap<Arc<str>, String>,
    files: usize,
    bytes: usize,
    /// What parameters have expanded to.
    expanded_bytes: usize,
    rules: Vec<Rule>,
    credentials: BTreeMap<String, (Arc<Credential>, Origin)>,
    limits: StatedLimits,
    included_defaults: Vec<(Origin, Option<Action>, Option<Mode>)>,
}

impl<'a> Source<'a> {
    pub fn document(name: &str, bytes: &'a [u8]) -> Self {
        Source {
            name: name.into(),
            bytes: bytes.into(),
            identity: Identity::Document,
        }
    }

    fn built_in(kind: Kind, name: &str) -> Option<Self> {
        let label: Arc<str> = format!("{} {name}", kind.files().noun).into();
        Some(Source {
            bytes: kind.files().text(name)?.as_bytes().into(),
            name: label.clone(),
            identity: Identity::BuiltIn(label),
        })
    }

    fn file(path: &Path) -> io::Result<Self> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?
            .take(MAX_BYTES as u64 + 1)
            .read_to_end(&mut bytes)?;
        Ok(Source {
            name: path.to_string_lossy().into(),
            bytes: bytes.into(),
            // A pipe has no canonical path.
            identity: Identity::File(path.canonicalize().unwrap_or_else(|_| path.into())),
        })
    }
}

impl Policy {
    /// The most bytes that [`Policy::parse`] accepts.
    pub const MAX_BYTES: usize = MAX_BYTES;

    /// Reads a file, and the presets and files that it includes.
    pub fn load(path: &Path) -> Result<Policy, PolicyError> {
        let source = Source::file(path).map_err(|error| {
            Problem::new(format!("cannot read the policy: {error}"))
                .in_file(&path.to_string_lossy(), "")
        })?;
        load(&source)
    }

    /// Reads YAML or JSON, which may include presets but no files. `name` is for messages.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Policy, PolicyError> {
        load(&Source::document(name, bytes))
    }

    pub fn preset(name: &str) -> Option<Policy> {
        Policy::built_in(Kind::Preset, name)
    }

    pub fn preset_names() -> &'static [&'static str] {
        PRESETS.names
    }

    /// With the defaults of its parameters.
    pub fn provider(name: &str) -> Option<Policy> {
        Policy::built_in(Kind::Provider, name)
    }

    pub fn provider_names() -> &'static [&'static str] {
        PROVIDERS.names
    }

    fn built_in(kind: Kind, name: &str) -> Option<Policy> {
        let policy = load(&Source::built_in(kind, name)?);
        Some(policy.expect("what is built in is tested"))
    }
}

fn load(source: &Source<'_>) -> Result<Policy, PolicyError> {
    let mut loader = Loader::default();
    let top = loader.add(source, &Arguments::default())?;
    finish(loader, source, top)
}

/// For a source that has been read already.
pub(super) fn load_tree(source: &Source<'_>, root: Node) -> Result<Policy, PolicyError> {
    let file = File::from_tree(&source.name, root);
    let file = file.map_err(|problem| problem.in_file(&source.name, ""))?;
    let mut loader = Loader::default();
    let top = loader.add_file(source, file)?;
    finish(loader, source, top)
}

fn finish(mut loader: Loader, source: &Source<'_>, top: File) -> Result<Policy, PolicyError> {
    loader.mark_withheld_credentials();
    loader.drop_repeated_rules();
    loader.check_glob_count()?;
    loader.check_credential_names()?;
    loader.check_logins()?;
    overlap::check(&loader.rules).map_err(|(rule, problem)| loader.error(&rule.origin, problem))?;
    let mode = top.mode.unwrap_or(Mode::Enforce);
    let overruled = |(_, theirs, their_mode): &(Origin, Option<Action>, Option<Mode>)| {
        (theirs.is_some_and(|it| it != Action::Deny) && top.default != *theirs)
            || their_mode.is_some_and(|theirs| theirs != mode)
    };
    let overruled_includes = loader.included_defaults.into_iter().filter(overruled);
    Ok(Policy {
        name: source.name.clone(),
        overruled_includes: overruled_includes.map(|(origin, ..)| origin).collect(),
        default: top.default,
        mode,
        index: Index::new(&loader.rules),
        rules: loader.rules,
        has_logins: loader
            .credentials
            .values()
            .any(|(it, _)| it.login().is_some()),
        credentials: loader.credentials,
        limits: loader.limits,
        tests: top.tests,
        text: OnceLock::new(),
        damage: None,
    })
}

impl Loader {
    /// Takes in the file's rules, credentials and limits, and returns the rest of it.
    fn add(&mut self, source: &Source<'_>, arguments: &Arguments) -> Result<File, PolicyError> {
        let name = &source.name;
        self.bytes += source.bytes.len();
        if self.bytes > MAX_BYTES {
            let limit = MAX_BYTES >> 20;
            let message = format!("a policy with its includes is at most {limit} MiB");
            return Err(Problem::new(message)
                .help("merge rules into wildcards or ranges")
                .in_file(name, ""));
        }
        let text = encoding::decode(name, &source.bytes)?;
        let file = File::read(name, &text, arguments, &mut self.expanded_bytes)
            .map_err(|problem| problem.in_file(name, &text))?;
        self.texts.insert(name.clone(), text);
        self.add_file(source, file)
    }

    fn add_file(&mut self, source: &Source<'_>, mut file: File) -> Result<File, PolicyError> {
        self.seen.insert(source.identity.clone());
        self.files += 1;

        self.chain
            .push((source.identity.clone(), source.name.clone()));
        for (entry, origin) in &file.includes {
            let opened = self.open(source, Kind::Preset, entry);
            if let Some(next) = opened.map_err(|problem| self.error(origin, problem))? {
                let included = self.add(&next, &Arguments::default())?;
                self.included_defaults
                    .push((origin.clone(), included.default, included.mode));
            }
        }
        for (entry, origin, arguments) in &file.providers {
            self.add_provider(source, entry, arguments, origin)?;
        }
        self.chain.pop();

        self.rules.extend(std::mem::take(&mut file.rules));
        if let Some(excess) = self.rules.get(MAX_RULES) {
            return Err(self.error(&excess.origin, too_many_rules()));
        }
        for (credential, origin) in file.credentials.drain(..) {
            self.add_credential(credential, origin)?;
        }
        self.limits = self.limits.tighter(file.limits);
        Ok(file)
    }

    fn add_provider(
        &mut self,
        parent: &Source<'_>,
        entry: &str,
        arguments: &Arguments,
        origin: &Origin,
    ) -> Result<(), PolicyError> {
        let opened = self.open(parent, Kind::Provider, entry);
        let Some(provider) = opened.map_err(|problem| self.error(origin, problem))? else {
            return Ok(());
        };
        let is_built_in = matches!(provider.identity, Identity::BuiltIn(_));
        self.add(&provider, arguments).map(drop).map_err(|error| {
            if !is_built_in && error.position().is_some() {
                return error;
            }
            // The cause is an argument, so the error belongs where that was written.
            let problem = Problem::new(format!("{}: {}", quoted(entry), error.message()));
            let problem = error.help().into_iter().fold(problem, Problem::help);
            self.error(origin, problem)
        })
    }

    /// `None` if the entry has been included already.
    fn open(
        &self,
        parent: &Source<'_>,
        kind: Kind,
        entry: &str,
    ) -> Result<Option<Source<'static>>, Problem> {
        if !entry.contains(['/', '.', '\\']) {
            let source = Source::built_in(kind, entry).ok_or_else(|| kind.unknown(entry))?;
            let is_admitted = self.admit(kind, &source.identity, &source.name)?;
            return Ok(is_admitted.then_some(source));
        }
        if !matches!(parent.identity, Identity::File(_)) {
            let noun = kind.files().noun;
            let message = format!("the file {} cannot be included here", quoted(entry));
            return Err(Problem::new(message).help(format!(
                "only {noun}s can; the `postern` command inlines files before it sends a policy"
            )));
        }
        let folder = Path::new(&*parent.name).parent().unwrap_or(Path::new(""));
        let path: PathBuf = folder.join(entry).components().collect();
        let name = path.to_string_lossy();
        let unreadable = |error: io::Error| {
            Problem::new(format!("cannot read {}: {error}", quoted(&name)))
                .help("paths are relative to the file that includes them, with forward slashes")
        };
        let identity = Identity::File(path.canonicalize().map_err(unreadable)?);
        if !self.admit(kind, &identity, &name)? {
            return Ok(None);
        }
        if !path.is_file() {
            return Err(unreadable(io::Error::other("it is not a regular file")));
        }
        Source::file(&path).map(Some).map_err(unreadable)
    }

    fn admit(&self, kind: Kind, identity: &Identity, name: &str) -> Result<bool, Problem> {
        if let Some(start) = self.chain.iter().position(|(open, _)| open == identity) {
            let names = self.chain[start..].iter().map(|(_, name)| &**name);
            let cycle = printable(&Vec::from_iter(names.chain([name])).join(" -> "));
            return Err(Problem::new(format!("include cycle: {cycle}")).help("remove this entry"));
        }
        if kind == Kind::Preset && self.seen.contains(identity) {
            return Ok(false);
        }
        if self.chain.len() > MAX_INCLUDE_DEPTH {
            let message = format!("includes are nested more than {MAX_INCLUDE_DEPTH} deep");
            return Err(Problem::new(message).help("include the files from the top one"));
        }
        if self.files >= MAX_FILES {
            let message = format!("a policy has at most {MAX_FILES} files");
            return Err(Problem::new(message).help("merge some"));
        }
        Ok(true)
    }

    fn add_credential(
        &mut self,
        credential: Credential,
        origin: Origin,
    ) -> Result<(), PolicyError> {
        let name = credential.name.clone();
        let is_in_same_file = |first: &Origin| first.file == origin.file && *first != origin;
        match self.credentials.get(&name) {
            Some((known, first)) if **known != credential || is_in_same_file(first) => {
                let problem = Problem::new(format!("the credential `{name}` is repeated"));
                let help = format!("rename it, or the one at {first}");
                Err(self.error(&origin, problem.help(help)))
            }
            Some(_) => Ok(()),
            None => {
                self.credentials
                    .insert(name, (Arc::new(credential), origin));
                Ok(())
            }
        }
    }

    /// `none` is a name like any other where the policy defines a credential of it.
    fn mark_withheld_credentials(&mut self) {
        if self.credentials.contains_key(NO_CREDENTIAL) {
            return;
        }
        for Rule { terms, .. } in &mut self.rules {
            terms.withholds_credential =
                terms.credential.take_if(|it| it == NO_CREDENTIAL).is_some();
        }
    }

    fn check_glob_count(&self) -> Result<(), PolicyError> {
        let mut seen = HashSet::new();
        let is_new_glob = |rule: &&'_ Rule| matches!(rule.hosts(), HostPattern::Glob(glob) if seen.insert(glob.clone()));
        let Some(excess) = self.rules.iter().filter(is_new_glob).nth(MAX_GLOBS) else {
            return Ok(());
        };
        let message = format!("a policy has at most {MAX_GLOBS} hosts with a `*` past their start");
        let problem = Problem::new(message).help("use \"*.DOMAIN\" for some");
        Err(self.error(&excess.origin, problem))
    }

    fn drop_repeated_rules(&mut self) {
        let mut seen = HashSet::with_capacity(self.rules.len());
        let is_first = self.rules.iter().map(|rule| seen.insert(&rule.terms));
        let mut first = Vec::from_iter(is_first).into_iter();
        self.rules.retain(|_| first.next().unwrap_or(true));
        self.rules.shrink_to_fit();
    }

    fn check_credential_names(&self) -> Result<(), PolicyError> {
        for rule in &self.rules {
            if let Some(name) = &rule.terms.credential
                && !self.credentials.contains_key(name)
            {
                let define = "define it under `credentials`, like `{secret: NAME, as: bearer}`";
                let defined = self.credentials.keys().map(String::as_str);
                let help = did_you_mean(name, defined).unwrap_or(define.into());
                let problem = Problem::new(format!("unknown credential {}", quoted(name)));
                return Err(self.error(&rule.origin, problem.help(help)));
            }
        }
        Ok(())
    }

    fn check_logins(&self) -> Result<(), PolicyError> {
        let logs_in = |rule: &&Rule| {
            let credential = rule.terms.credential.as_ref();
            let defined = credential.and_then(|name| self.credentials.get(name));
            defined.is_some_and(|(credential, _)| credential.login().is_some())
        };
        let mut logins = self.rules.iter().filter(logs_in);
        let Some(rule) = logins.find(|rule| rule.is_http() || !rule.names_ports()) else {
            return Ok(());
        };
        let problem = Problem::new("a rule with a `postgres` credential is for a host and a port")
            .help("write `host: \"db.example.com:5432\"`, with no methods or paths");
        Err(self.error(&rule.origin, problem))
    }

    fn error(&self, origin: &Origin, problem: Problem) -> PolicyError {
        let text = self.texts.get(&origin.file).map_or("", String::as_str);
        problem.at(origin.position).in_file(&origin.file, text)
    }
}
