//! The further ids that the host lends a user. Workers run as those, and an image's files have them.

use std::fs;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use nix::unistd::{Gid, Uid, User};

/// From 1 up to `nobody`, which Debian's packages use.
const NEEDED: u64 = 65_535;
const USERS: &str = "/etc/subuid";
const GROUPS: &str = "/etc/subgid";
/// The usual start of the ranges that `useradd` hands out.
const FIRST_FREE: u64 = 100_000;
const MAP: &str = r#"read -r _ &&
newuidmap "$PPID" 0 "$1" 1 1 "$2" "$0" && newgidmap "$PPID" 0 "$3" 1 1 "$4" "$0""#;

/// A process that stays outside the user namespace, since only such a one may write its maps.
pub struct Mapper(Child);

impl Mapper {
    /// `None` if the user has no such ids.
    pub fn start(user: Uid, group: Gid) -> Option<Mapper> {
        let [users, groups] = [USERS, GROUPS].map(|file| first_id(&read(file), &names_of(user)));
        let numbers = [
            NEEDED,
            user.as_raw().into(),
            users?,
            group.as_raw().into(),
            groups?,
        ];
        let mut shell = Command::new("/bin/sh");
        shell
            .args(["-c", MAP])
            .args(numbers.map(|it| it.to_string()));
        shell.stdin(Stdio::piped()).stderr(Stdio::null());
        shell.spawn().ok().map(Mapper)
    }

    /// Call once the namespace exists. Says whether it has its maps.
    pub fn finish(mut self) -> bool {
        if let Some(input) = &mut self.0.stdin {
            let _ = input.write_all(b"\n");
        }
        self.0.wait().is_ok_and(|status| status.success())
    }
}

pub fn remedy(user: Uid) -> String {
    let names = names_of(user);
    let files = [USERS, GROUPS].map(read);
    if files.iter().all(|it| first_id(it, &names).is_some()) {
        return "VMs need subordinate ids, and newuidmap could not map yours; install it with \
                `sudo apt-get install uidmap`, and restart the gateway"
            .into();
    }
    let ends = files.iter().flat_map(|it| ranges(it));
    let first = ends.map(|(_, first, count)| first.saturating_add(count));
    let first = first.fold(FIRST_FREE, u64::max);
    let range = format!("{first}-{}", first.saturating_add(NEEDED));
    format!(
        "VMs need 65536 subordinate ids in {USERS} and {GROUPS}; run `sudo usermod --add-subuids \
         {range} --add-subgids {range} {}`, and restart the gateway",
        names[0]
    )
}

fn read(file: &str) -> String {
    fs::read_to_string(file).unwrap_or_default()
}

/// Both files may give a user by name or by number.
fn names_of(user: Uid) -> [String; 2] {
    let account = User::from_uid(user).ok().flatten();
    [
        account.map_or(user.to_string(), |it| it.name),
        user.to_string(),
    ]
}

fn first_id(text: &str, names: &[String]) -> Option<u64> {
    let is_own = |owner: &str| names.iter().any(|name| name == owner);
    let found = ranges(text).find(|(owner, _, count)| is_own(owner) && *count >= NEEDED);
    found.map(|(_, first, _)| first)
}

fn ranges(text: &str) -> impl Iterator<Item = (&str, u64, u64)> {
    text.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        let owner = fields.next()?;
        let mut number = || fields.next()?.parse().ok();
        Some((owner, number()?, number()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_users_own_range_of_full_size_counts() {
        let text = "# ranges\nother:100000:65536\ndev:200000:1000\n1000:300000:65536\r\n";
        let names = |name: &str, id: &str| [name.to_owned(), id.to_owned()];
        assert_eq!(first_id(text, &names("dev", "1000")), Some(300_000));
        assert_eq!(first_id(text, &names("dev", "1001")), None);
    }
}
