use std::path::Path;

use fastrand::Rng;
use tempfile::TempDir;

use super::*;

const PAGES: usize = 2 * BATCH + 9;

fn open(folders: &[impl AsRef<Path>]) -> io::Result<Snapshot> {
    let layers = folders
        .iter()
        .map(|folder| LayerFiles::open(folder.as_ref()));
    Snapshot::open(layers.collect::<io::Result<_>>()?, PAGES)
}

fn writer(folder: &TempDir, is_base: bool) -> LayerWriter {
    if is_base {
        LayerWriter::base(folder.path(), PAGES).unwrap()
    } else {
        LayerWriter::upper(folder.path()).unwrap()
    }
}

fn contents(folders: &[TempDir]) -> Vec<u8> {
    let mut memory = vec![1; PAGES * PAGE];
    open(folders).unwrap().read(0, &mut memory).unwrap();
    memory
}

#[test]
fn layers_and_their_merges_read_as_what_was_written() {
    let mut random = Rng::with_seed(1);
    let (mut model, mut folders) = (vec![0; PAGES * PAGE], Vec::new());
    for round in 0..40 {
        let folder = TempDir::new().unwrap();
        let mut layer = writer(&folder, round == 0);
        let mut next = 0;
        while let first @ ..PAGES = next + random.usize(0..150) {
            next = (first + random.usize(1..BATCH + 20)).min(PAGES);
            let run = &mut model[first * PAGE..next * PAGE];
            for page in run.chunks_mut(PAGE) {
                page[PAGE - 1] = random.u8(0..4);
            }
            if random.u8(..4) == 0 {
                run.fill(0);
                layer.add_free(first..next);
            } else {
                layer.add(first, run).unwrap();
            }
        }
        layer.finish().unwrap();
        folders.push(folder);
        assert!(contents(&folders) == model);

        if round % 3 == 2 {
            let (from, merged) = (random.usize(..folders.len()), TempDir::new().unwrap());
            let mut layer = writer(&merged, from == 0);
            let snapshot = open(&folders).unwrap();
            match random.bool() {
                true => snapshot.merge(from, &mut layer),
                false => snapshot.rebase(&open(&folders[..from]).unwrap(), &mut layer),
            }
            .unwrap();
            layer.finish().unwrap();
            folders.splice(from.., [merged]);
            assert!(contents(&folders) == model);
        }
    }
}

#[test]
fn a_layer_whose_pages_are_cut_short_is_refused() {
    let folders = [true, false].map(|is_base| {
        let folder = TempDir::new().unwrap();
        let mut layer = writer(&folder, is_base);
        layer.add(3, &[7; 2 * PAGE]).unwrap();
        layer.finish().unwrap();
        folder
    });
    assert!(open(&folders).is_ok());
    let pages = File::options()
        .write(true)
        .open(folders[1].path().join("memory.pages"));
    pages.unwrap().set_len(PAGE as u64).unwrap();
    assert!(open(&folders).is_err());
}

/// This process stands in for a worker, with its memory mapped as the VMM does.
#[test]
fn pages_that_were_given_back_are_dropped_and_their_next_use_is_kept() {
    let mut folders = vec![TempDir::new().unwrap()];
    let mut base = writer(&folders[0], true);
    base.add(0, &[7; 8 * PAGE]).unwrap();
    base.finish().unwrap();
    let mut run = |work: fn(&mut [u8]), freed: Range<usize>| {
        let (parent, folder) = (open(&folders).unwrap(), TempDir::new().unwrap());
        let mut ram = crate::kvm::Ram::new(PAGES, &parent).unwrap();
        let first_eight = Extent {
            first: 0,
            count: 8,
            layer: 0,
            stored_at: None,
            is_free: false,
        };
        work(ram.bytes(&first_eight));
        let memory = WorkerMemory::open(std::process::id(), ram.address(), PAGES).unwrap();
        let mut layer = writer(&folder, false);
        let hidden = memory.capture(&parent, vec![freed], &mut layer).unwrap();
        layer.finish().unwrap();
        folders.push(folder);
        let mut restored = crate::kvm::Ram::new(PAGES, &open(&folders).unwrap()).unwrap();
        let marks = restored.bytes(&first_eight).iter().step_by(PAGE);
        (hidden as usize / PAGE, Vec::from_iter(marks.copied()))
    };

    // Of the six that were given back, one is in use again.
    let (hidden, marks) = run(|ram| ram[3 * PAGE] = 1, 2..20);
    assert_eq!((hidden, &marks[..2], marks[3]), (5, &[7, 7][..], 1));
    let (hidden, marks) = run(|ram| ram[5 * PAGE..][..PAGE].fill(0), 0..0);
    assert_eq!((hidden, marks[3], marks[5]), (0, 1, 0));
}

#[test]
fn a_second_pass_replaces_what_the_first_added_and_leaves_no_copy_of_it() {
    const STALE: u8 = 0xee;
    let mut random = Rng::with_seed(2);
    let (mut model, mut folders) = (vec![0; PAGES * PAGE], Vec::new());
    for round in 0..12 {
        let (parent, folder) = (open(&folders).unwrap(), TempDir::new().unwrap());
        let (mut layer, before) = (writer(&folder, round == 0), model.clone());
        let mut add = |layer: &mut LayerWriter, page: usize, byte: u8| {
            let data = &mut model[page * PAGE..][..PAGE];
            data.fill(byte);
            parent
                .add_changes(page, data, &mut [0; PAGE], layer)
                .unwrap();
        };
        let is_rewritten = Vec::from_iter((0..PAGES).map(|_| random.u8(..3) == 0));
        for (page, &is_rewritten) in is_rewritten.iter().enumerate() {
            match random.u8(..4) {
                0 if is_rewritten => layer.add_free(page..page + 1),
                1 if is_rewritten => add(&mut layer, page, STALE),
                2 => add(&mut layer, page, random.u8(..3)),
                _ => {}
            }
        }
        layer.end_pass().unwrap();
        for page in (0..PAGES).filter(|&page| is_rewritten[page]) {
            // Some turn to zeros, and some back to what the parent has.
            add(
                &mut layer,
                page,
                [0, 1, before[page * PAGE]][random.usize(..3)],
            );
        }
        layer.finish().unwrap();
        let stored = std::fs::read(folder.path().join("memory.pages")).unwrap();
        assert!(!stored.contains(&STALE));
        folders.push(folder);
        assert!(contents(&folders) == model);
    }
}
