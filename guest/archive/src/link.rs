//! Writes a symbolic link to a tar stream.

use std::io::{self, Read, Write};
use std::path::Path;

use tar::{Builder, EntryType, Header};

/// With its target byte for byte. The library's own would tidy it, as from `a//./b` to `a/b`.
pub fn append_symlink(
    builder: &mut Builder<impl Write>,
    header: &mut Header,
    name: &Path,
    target: &[u8],
) -> io::Result<()> {
    header.set_entry_type(EntryType::Symlink);
    header.set_size(0);
    if header.set_link_name_literal(target).is_err() {
        let mut long = Header::new_gnu();
        long.set_entry_type(EntryType::GNULongLink);
        long.set_size(target.len() as u64 + 1);
        builder.append_data(&mut long, "@LongLink", target.chain(&[0][..]))?;
    }
    builder.append_data(header, name, io::empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_comes_back_as_it_was() {
        for target in [
            "a//./b/.".to_owned(),
            "./x//".repeat(20),
            "./x//".repeat(200),
        ] {
            let (mut builder, name) = (Builder::new(Vec::new()), "n/".repeat(90) + "link");
            append_symlink(
                &mut builder,
                &mut Header::new_gnu(),
                name.as_ref(),
                target.as_bytes(),
            )
            .unwrap();
            let stream = builder.into_inner().unwrap();
            let mut archive = tar::Archive::new(&stream[..]);
            let entry = archive.entries().unwrap().next().unwrap().unwrap();
            assert_eq!(entry.link_name_bytes().unwrap(), target.as_bytes());
            assert_eq!(entry.path_bytes(), name.as_bytes());
        }
    }
}
