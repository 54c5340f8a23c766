use std::os::unix::fs::MetadataExt;

use fastrand::Rng;

use super::*;

/// Spans two qcow2 tables and ends inside a cluster; only the two ends are used.
const SIZE: u64 = (512 << 20) + 3 * CLUSTER + SECTOR;
const WINDOW: u64 = 6 * CLUSTER;
const WINDOWS: [u64; 2] = [0, SIZE - WINDOW];

fn stack(files: &[(Format, File)]) -> Stack {
    let clone = |(format, file): &(Format, File)| (*format, file.try_clone().unwrap());
    Stack::open(files.iter().map(clone).collect(), SIZE).unwrap()
}

fn contents(files: &[(Format, File)]) -> [Vec<u8>; 2] {
    let mut disk = Disk::new(stack(files), tempfile::tempfile().unwrap()).unwrap();
    WINDOWS.map(|start| read(&mut disk, start..start + WINDOW).unwrap())
}

fn read(disk: &mut Disk, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    disk.locate(range, |length, source| {
        let start = bytes.len();
        bytes.resize(start + length, 0);
        source.map_or(Ok(()), |(file, at)| {
            read_padded(file, &mut bytes[start..], at)
        })
    })?;
    Ok(bytes)
}

#[test]
fn layers_and_their_merges_read_as_what_was_written() {
    let mut random = Rng::with_seed(1);
    let mut model = WINDOWS.map(|_| vec![0; WINDOW as usize]);
    let root = tempfile::tempfile().unwrap();
    root.set_len(SIZE).unwrap();
    random.fill(&mut model[0][..100_000]);
    root.write_all_at(&model[0], 0).unwrap();
    let mut files = vec![(Format::Raw, root)];

    for _ in 0..40 {
        let live = tempfile::tempfile().unwrap();
        let mut disk = Disk::new(stack(&files), live.try_clone().unwrap()).unwrap();
        for _ in 0..random.usize(0..5) {
            let (window, start) = (random.usize(0..2), random.usize(..WINDOW as usize));
            let end = (start + random.usize(1..3 * CLUSTER as usize)).min(WINDOW as usize);
            let data = &mut model[window][start..end];
            if random.u8(..3) == 0 {
                let range = WINDOWS[window] + start as u64..WINDOWS[window] + end as u64;
                disk.discard(range.clone()).unwrap();
                let left = read(&mut disk, range).unwrap();
                assert!(
                    left.iter()
                        .zip(&*data)
                        .all(|(now, was)| now == was || *now == 0)
                );
                data.copy_from_slice(&left);
                continue;
            }
            data.fill(if random.bool() { 0 } else { random.u8(..) });
            disk.write(WINDOWS[window] + start as u64, data).unwrap();
        }
        disk.flush().unwrap();
        files.push((Format::Qcow2, live));
        assert!(contents(&files) == model);

        let (from, merged) = (random.usize(..files.len()), tempfile::tempfile().unwrap());
        stack(&files[from..])
            .flatten(
                merged.try_clone().unwrap(),
                random.bool().then(|| stack(&files[..from])),
            )
            .unwrap();
        files.splice(from.., [(Format::Qcow2, merged)]);
        assert!(contents(&files) == model);
    }
}

#[test]
fn a_discard_frees_the_live_layer_and_hides_only_what_the_parent_stores() {
    let (root, live) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
    root.write_all_at(&[1; 2 * CLUSTER as usize], 0).unwrap();
    root.set_len(SIZE).unwrap();
    let files = [
        (Format::Raw, root),
        (Format::Qcow2, live.try_clone().unwrap()),
    ];
    let mut disk = Disk::new(stack(&files[..1]), live.try_clone().unwrap()).unwrap();
    for _ in 0..3 {
        disk.write(CLUSTER, &vec![2; 4 << 20]).unwrap();
        disk.discard(0..SIZE).and_then(|()| disk.flush()).unwrap();
        let file = live.metadata().unwrap();
        assert!(file.blocks() * 512 < 1 << 20 && file.len() < 5 << 20);
    }

    let parent = Some(stack(&files[..1]));
    let saved = stack(&files[1..]).flatten(tempfile::tempfile().unwrap(), parent);
    let saved = saved.unwrap();
    assert_eq!((saved.disk_bytes, saved.freed_bytes), (0, 2 * CLUSTER));
}

#[test]
fn small_writes_and_discards_are_counted_as_what_they_cost() {
    let live = tempfile::tempfile().unwrap();
    let mut disk = Disk::new(stack(&[]), live.try_clone().unwrap()).unwrap();
    for at in (0..32).map(|cluster| cluster * CLUSTER) {
        disk.write(at, &[1]).unwrap();
        disk.discard(at..at + CLUSTER).unwrap();
        disk.write(at, &[1]).unwrap();
        disk.write(at, &[2]).unwrap();
        disk.discard(at + 4096..at + CLUSTER).unwrap();
        assert_eq!(disk.take_written(), 2 * CLUSTER + 1);
    }
    disk.flush().unwrap();
    assert_eq!(disk.take_written(), CLUSTER);
    assert!(live.metadata().unwrap().blocks() * 512 >= 32 * CLUSTER);
}

#[test]
fn a_request_past_the_end_is_refused() {
    let mut disk = Disk::new(stack(&[]), tempfile::tempfile().unwrap()).unwrap();
    for offset in [SIZE - 1, SIZE, u64::MAX] {
        assert!(disk.write(offset, &[1, 2]).is_err());
        assert!(read(&mut disk, offset..offset.saturating_add(2)).is_err());
    }
}

#[test]
fn a_layer_that_a_worker_has_mangled_is_refused_or_read_without_a_panic() {
    let mut random = Rng::with_seed(2);
    let mut refusals = 0;
    for _ in 0..200 {
        let live = tempfile::tempfile().unwrap();
        let mut disk = Disk::new(stack(&[]), live.try_clone().unwrap()).unwrap();
        disk.write(0, b"data").and_then(|()| disk.flush()).unwrap();
        let clusters = live.metadata().unwrap().len() / CLUSTER;
        for _ in 0..4 {
            let at = random.u64(..clusters) * CLUSTER + random.u64(..104);
            live.write_all_at(&[random.u8(..)], at).unwrap();
        }
        let opened = Stack::open(vec![(Format::Qcow2, live)], SIZE);
        let flattened = opened.and_then(|mut stack| stack.flatten(tempfile::tempfile()?, None));
        refusals += usize::from(flattened.is_err());
    }
    assert!((1..200).contains(&refusals), "{refusals}");
}
