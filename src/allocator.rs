//! mimalloc for the gateway, where it saves a sixth of a request's CPU time, and the system's
//! allocator otherwise: a worker's list of system calls is made for that one.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mimalloc::MiMalloc;

struct Chosen;

#[global_allocator]
static ALLOCATOR: Chosen = Chosen;
static IS_GATEWAY: AtomicBool = AtomicBool::new(false);

/// glibc calls this with the arguments before `main`, and so before Rust allocates.
#[cfg(target_env = "gnu")]
#[used]
#[unsafe(link_section = ".init_array")]
static CHOOSE: extern "C" fn(c_int, *const *const c_char) = {
    extern "C" fn choose(count: c_int, arguments: *const *const c_char) {
        // SAFETY: there are `count` arguments, each a C string.
        let is_up = count > 1 && unsafe { CStr::from_ptr(*arguments.add(1)) } == c"up";
        IS_GATEWAY.store(is_up, Relaxed);
    }
    choose
};

macro_rules! delegate {
    ($($method:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        unsafe fn $method(&self, $($argument: $kind),*) -> $result {
            // SAFETY: the caller's promises are passed on.
            unsafe {
                match IS_GATEWAY.load(Relaxed) {
                    true => MiMalloc.$method($($argument),*),
                    false => System.$method($($argument),*),
                }
            }
        }
    )*};
}

// SAFETY: the choice never changes after the first allocation, so each block returns to its source.
unsafe impl GlobalAlloc for Chosen {
    delegate! {
        alloc(layout: Layout) -> *mut u8;
        alloc_zeroed(layout: Layout) -> *mut u8;
        realloc(block: *mut u8, layout: Layout, size: usize) -> *mut u8;
        dealloc(block: *mut u8, layout: Layout) -> ();
    }
}
