//! Chromium, and all that is built on it, finds added roots only through the user's NSS database.
//!
//! Ours are in a read-only database of their own, which the user's list of modules names. So the
//! user's certificates and keys are never touched.

use std::path::{Path, PathBuf};

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

use crate::certificates;
use crate::sqlite::{self, Value};

/// The file that [`database`] gives the content of.
pub const DATABASE: &str = "cert9.db";
/// In a user's [`folder`].
pub const MODULES: &str = "pkcs11.txt";
const MODULE_NAME: &str = "name=Postern";

// PKCS #11 attributes, and NSS's own.
const CLASS: u32 = 0x0;
const TOKEN: u32 = 0x1;
const PRIVATE: u32 = 0x2;
const LABEL: u32 = 0x3;
const VALUE: u32 = 0x11;
const CERTIFICATE_TYPE: u32 = 0x80;
const ISSUER: u32 = 0x81;
const SERIAL_NUMBER: u32 = 0x82;
const SUBJECT: u32 = 0x101;
const ID: u32 = 0x102;
const SERVER_AUTH: u32 = 0xce53_6358;
const CLIENT_AUTH: u32 = 0xce53_6359;
const CODE_SIGNING: u32 = 0xce53_635a;
const EMAIL_PROTECTION: u32 = 0xce53_635b;
const STEP_UP_APPROVED: u32 = 0xce53_6360;
const SHA1_HASH: u32 = 0xce53_63b4;
const COLUMNS: [u32; 16] = [
    CLASS,
    TOKEN,
    PRIVATE,
    LABEL,
    VALUE,
    CERTIFICATE_TYPE,
    ISSUER,
    SERIAL_NUMBER,
    SUBJECT,
    ID,
    SERVER_AUTH,
    CLIENT_AUTH,
    CODE_SIGNING,
    EMAIL_PROTECTION,
    STEP_UP_APPROVED,
    SHA1_HASH,
];
const CLASS_CERTIFICATE: [u8; 4] = 1_u32.to_be_bytes();
const CLASS_TRUST: [u8; 4] = 0xce53_4353_u32.to_be_bytes();
const TYPE_X509: [u8; 4] = [0; 4];
const TRUSTED_DELEGATOR: [u8; 4] = 0xce53_4352_u32.to_be_bytes();
const MUST_VERIFY: [u8; 4] = 0xce53_4353_u32.to_be_bytes();

type Object = Vec<(u32, Vec<u8>)>;

/// Trusts the certificates of a PEM bundle to vouch for servers.
pub fn database(bundle: &str) -> Vec<u8> {
    let objects = certificates(bundle).enumerate();
    let objects = objects.filter_map(|(index, der)| objects_of(index, &der));
    let objects: Vec<Object> = objects.flatten().collect();
    let mut rows = Vec::new();
    for (id, object) in (1..).zip(&objects) {
        let mut row = vec![Value::Integer(id)];
        row.extend(COLUMNS.map(|column| {
            let found = object.iter().find(|(attribute, _)| *attribute == column);
            found.map_or(Value::Null, |(_, bytes)| Value::Blob(bytes))
        }));
        rows.push(row);
    }
    let mut columns = vec!["id".to_owned()];
    columns.extend(COLUMNS.map(|attribute| format!("a{attribute:x}")));
    sqlite::database("nssPublic", &columns, &rows)
}

/// Newer versions of Chromium use the second place, unless the first exists.
pub fn folder(home: &Path) -> PathBuf {
    let classic = home.join(".pki/nssdb");
    let newer = home.join(".local/share/pki/nssdb");
    if !classic.exists() && newer.exists() {
        return newer;
    }
    classic
}

/// A list of modules, with the one for the [`DATABASE`] in `folder` in place of an earlier one.
pub fn with_module(modules: &str, folder: &Path) -> String {
    let entries = modules.split("\n\n").map(str::trim);
    let others = entries.filter(|it| !it.is_empty() && !it.lines().any(|it| it == MODULE_NAME));
    let ours = format!(
        "library=libsoftokn3.so\n{MODULE_NAME}\nparameters=configdir='sql:{}' \
         tokenDescription=Postern flags=readOnly,noKeyDB,noModDB",
        folder.display()
    );
    Vec::from_iter(others.chain([ours.as_str()])).join("\n\n") + "\n\n"
}

/// Has this thread use files with a user's rights, since a home may hold links to anywhere.
pub fn as_user<T>(uid: Uid, gid: Gid, work: impl FnOnce() -> T) -> T {
    let own_gid = setfsgid(gid);
    let own_uid = setfsuid(uid);
    let outcome = work();
    setfsuid(own_uid);
    setfsgid(own_gid);
    outcome
}

/// The certificate, and the trust in it.
fn objects_of(index: usize, der: &[u8]) -> Option<[Object; 2]> {
    const VERSION_TAG: u8 = 0xa0;
    let (_, certificate) = take_element(&mut &*der)?;
    let (_, mut fields) = take_element(&mut &*certificate)?;
    if fields.first() == Some(&VERSION_TAG) {
        take_element(&mut fields)?;
    }
    let [serial, _algorithm, issuer, _validity, subject] =
        [(); 5].map(|()| take_element(&mut fields).map(|(whole, _)| whole.to_vec()));
    let hash = sha1_smol::Sha1::from(der).digest().bytes();
    let common = vec![
        (TOKEN, vec![1]),
        (PRIVATE, vec![0]),
        (LABEL, format!("Postern {index}").into_bytes()),
        (ISSUER, issuer?),
        (SERIAL_NUMBER, serial?),
    ];
    let certificate = vec![
        (CLASS, CLASS_CERTIFICATE.to_vec()),
        (CERTIFICATE_TYPE, TYPE_X509.to_vec()),
        (VALUE, der.to_vec()),
        (SUBJECT, subject?),
        (ID, hash.to_vec()),
    ];
    let trust = vec![
        (CLASS, CLASS_TRUST.to_vec()),
        (SHA1_HASH, hash.to_vec()),
        (SERVER_AUTH, TRUSTED_DELEGATOR.to_vec()),
        (CLIENT_AUTH, MUST_VERIFY.to_vec()),
        (CODE_SIGNING, MUST_VERIFY.to_vec()),
        (EMAIL_PROTECTION, MUST_VERIFY.to_vec()),
        (STEP_UP_APPROVED, vec![0]),
    ];
    Some([certificate, trust].map(|own| [own, common.clone()].concat()))
}

/// The next DER element: whole, and its content alone.
fn take_element<'a>(input: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (header, length) = match **input {
        [_, length @ ..=0x7f, ..] => (2, u16::from(length)),
        [_, 0x81, length, ..] => (3, u16::from(length)),
        [_, 0x82, high, low, ..] => (4, u16::from_be_bytes([high, low])),
        _ => return None,
    };
    let whole = input.split_off(..header + usize::from(length))?;
    Some((whole, &whole[header..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_own_modules_stay_and_ours_is_listed_once() {
        let own = "library=\nname=NSS Internal PKCS #11 Module\n\n";
        let first = with_module(own, Path::new("/old"));
        let second = with_module(&first, Path::new("/new"));
        assert!(second.starts_with(own));
        assert_eq!(second, first.replace("/old", "/new"));
    }
}
