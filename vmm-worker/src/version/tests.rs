use tempfile::TempDir;

use super::*;

fn root(size: u64) -> TempDir {
    let (image, folder) = (
        tempfile::NamedTempFile::new().unwrap(),
        TempDir::new().unwrap(),
    );
    image.as_file().set_len(size).unwrap();
    import_disk(image.path(), folder.path()).unwrap();
    folder
}

fn refusal(folders: &[&TempDir]) -> String {
    let chain: Vec<_> = folders
        .iter()
        .map(|folder| folder.path().to_owned())
        .collect();
    Chain::open(&chain)
        .err()
        .expect("the chain opens")
        .to_string()
}

#[test]
fn versions_that_do_not_belong_together_are_refused() {
    let (small, large, merged) = (root(1 << 20), root(2 << 20), TempDir::new().unwrap());
    merge(
        &[small.path().into()],
        0,
        MergedMemory::AsLayered,
        merged.path(),
    )
    .unwrap();
    assert!(Chain::open(&[small.path().into(), merged.path().into()]).is_ok());
    assert!(refusal(&[&large, &merged]).contains("does not continue"));
}

#[test]
fn a_newer_format_is_named_and_left_alone() {
    let folder = root(1 << 20);
    fs::write(folder.path().join("manifest.json"), r#"{"format": 99}"#).unwrap();
    assert!(refusal(&[&folder]).contains("has format 99"));
}
