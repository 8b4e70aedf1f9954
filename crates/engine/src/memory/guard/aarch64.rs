//! Guarded calls on aarch64. The mark is in `x20`.

use std::arch::{asm, naked_asm};

use super::Fault;

/// The mark is this combined with the callee's stack pointer. So it matches only while the callee has pushed nothing,
/// and therefore has changed neither its return address nor any register that its caller relies on.
const MARK: u64 = 0x706f_6c79_7261_696c;

/// Calls a C function, and returns its result unless it faults. A fault in one that uses the stack is not caught.
///
/// # Safety
/// The call must be sound with these arguments, apart from pages that are unmapped or protected.
#[inline]
pub(in crate::memory) unsafe fn call(function: *const (), arguments: [usize; 4]) -> Result<u64, Fault> {
    let (result, mark): (u64, u64);
    // SAFETY: the caller vouches for the call, which follows the C convention that the clobbers declare.
    unsafe {
        asm!(
            "mov x20, sp",
            "eor x20, x20, x4",
            "blr x5",
            "mov x4, x20",
            "mov x20, xzr",
            inout("x0") arguments[0] => result,
            in("x1") arguments[1],
            in("x2") arguments[2],
            in("x3") arguments[3],
            inout("x4") MARK => mark,
            in("x5") function,
            out("x20") _,
            clobber_abi("C"),
        );
    }
    if mark == 0 { Err(Fault) } else { Ok(result) }
}

/// If the interrupted thread is in a guarded call, makes that return with its mark cleared.
pub(super) fn recover(context: &mut libc::ucontext_t) -> bool {
    let machine = &mut context.uc_mcontext;
    if machine.regs[20] != machine.sp ^ MARK {
        return false;
    }
    machine.pc = machine.regs[30];
    machine.regs[20] = 0;
    true
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn load_32(address: usize) -> u64 {
    naked_asm!("ldar w0, [x0]", "ret")
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn load_64(address: usize) -> u64 {
    naked_asm!("ldar x0, [x0]", "ret")
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn compare_swap_32(address: usize, old: u64, new: u64) -> u64 {
    naked_asm!(
        "2: ldaxr w3, [x0]",
        "cmp w3, w1",
        "b.ne 3f",
        "stlxr w4, w2, [x0]",
        "cbnz w4, 2b",
        "3: mov w0, w3",
        "ret",
    )
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn compare_swap_64(address: usize, old: u64, new: u64) -> u64 {
    naked_asm!(
        "2: ldaxr x3, [x0]",
        "cmp x3, x1",
        "b.ne 3f",
        "stlxr w4, x2, [x0]",
        "cbnz w4, 2b",
        "3: mov x0, x3",
        "ret",
    )
}
