//! A parsed policy keeps memory in proportion to its text.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::policy;

thread_local! {
    /// Per thread, since the other tests run beside this one.
    static IN_USE: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged, and the counter never allocates.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        IN_USE.set(IN_USE.get().wrapping_add(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.set(IN_USE.get().wrapping_sub(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// How many bytes stay allocated for each byte of 100 rules with 200 paths each.
fn kept_per_byte(path: fn(usize, usize) -> String) -> usize {
    let rule = |rule| {
        let paths = Vec::from_iter((0..200).map(|n| path(rule, n))).join(",");
        format!("- {{host: a.test, name: r{rule}, paths: [{paths}]}}\n")
    };
    let text = format!("allow:\n{}", (0..100).map(rule).collect::<String>()).replace(",/", ", /");
    let before = IN_USE.get();
    let _policy = policy(&text);
    IN_USE.get().wrapping_sub(before) / text.len()
}

#[test]
fn paths_keep_a_small_multiple_of_their_text() {
    let short = kept_per_byte(|_, n| format!("/{n}"));
    let distinct = kept_per_byte(|rule, n| format!("/V{rule}/{n}"));
    let deep = kept_per_byte(|rule, n| format!("/{rule}/{n}{}", "/a".repeat(50)));
    assert!(
        short <= 8 && distinct <= 24 && deep <= 3,
        "{short} {distinct} {deep}"
    );
}
