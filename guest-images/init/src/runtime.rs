//! What a C library would provide: the entry point and a heap.

#![allow(unsafe_code, reason = "there is nothing underneath to build on")]

use alloc::format;
use core::alloc::{GlobalAlloc, Layout};
use core::arch::naked_asm;
use core::ffi::{CStr, c_char};
use core::ptr;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::failure::Failure;
use crate::sys;

/// The stack as the kernel set it up: a count, the arguments, a null, the environment, a null.
#[repr(transparent)]
pub struct StartUp(*const usize);

impl StartUp {
    pub fn arguments(&self) -> impl Iterator<Item = &'static CStr> {
        self.strings(1)
    }

    pub fn environment(&self) -> impl Iterator<Item = &'static CStr> {
        self.strings(self.arguments().count() + 2)
    }

    fn strings(&self, first: usize) -> impl Iterator<Item = &'static CStr> {
        (first..).map_while(|index| {
            // SAFETY: both lists end with a null, and their strings live as long as the process.
            unsafe {
                let text = *self.0.add(index).cast::<*const c_char>();
                (!text.is_null()).then(|| CStr::from_ptr(text))
            }
        })
    }
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn _start() -> ! {
    extern "C" fn enter(start: StartUp) -> ! {
        crate::main(start)
    }
    naked_asm!(
        // This tells `pmcvm profile` that a stack is whole.
        ".cfi_startproc; .cfi_undefined rip",
        "mov rdi, rsp",
        "call {}",
        ".cfi_endproc",
        sym enter,
    )
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    Failure(format!("{info}")).print();
    sys::exit(1)
}

/// Hands out a zeroed region from its start, and takes back only the latest block. That is enough
/// because the loops that may run for days reuse their buffers, and each command has its own process.
struct Heap {
    used: AtomicUsize,
}

const HEAP_SIZE: usize = 64 << 20;
static mut ARENA: [u8; HEAP_SIZE] = [0; HEAP_SIZE];

#[global_allocator]
static HEAP: Heap = Heap {
    used: AtomicUsize::new(0),
};

// SAFETY: blocks are aligned, lie inside the arena and do not overlap. There is only one thread.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let arena = (&raw mut ARENA).cast::<u8>();
        let address = (arena.addr() + self.used.load(Relaxed)).next_multiple_of(layout.align());
        let end = address - arena.addr() + layout.size();
        if end > HEAP_SIZE {
            return ptr::null_mut();
        }
        self.used.store(end, Relaxed);
        arena.with_addr(address)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let start = block.addr() - (&raw const ARENA).addr();
        if start + layout.size() == self.used.load(Relaxed) {
            self.used.store(start, Relaxed);
        }
    }
}
