//! Guarded calls on x86-64. The mark is in `r12`.

use std::arch::{asm, naked_asm};

use super::Fault;

/// The mark is this combined with the callee's stack pointer. So it matches only while the callee has pushed nothing,
/// and therefore has changed no register that its caller relies on.
const MARK: u64 = 0x706f_6c79_7261_696c;
const DIRECTION_FLAG: i64 = 1 << 10;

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
            "lea r12, [rsp - 8]",
            "xor r12, r8",
            "call rax",
            "mov r8, r12",
            "xor r12d, r12d",
            inout("rax") function => result,
            inout("r8") MARK => mark,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("rdx") arguments[2],
            in("rcx") arguments[3],
            out("r12") _,
            clobber_abi("C"),
        );
    }
    if mark == 0 { Err(Fault) } else { Ok(result) }
}

/// If the interrupted thread is in a guarded call, makes that return with its mark cleared.
pub(super) fn recover(context: &mut libc::ucontext_t) -> bool {
    let registers = &mut context.uc_mcontext.gregs;
    let stack = registers[libc::REG_RSP as usize];
    if registers[libc::REG_R12 as usize] != stack ^ MARK as i64 {
        return false;
    }
    // SAFETY: the mark shows that the stack pointer is where the call left its return address.
    registers[libc::REG_RIP as usize] = unsafe { std::ptr::with_exposed_provenance::<i64>(stack as usize).read() };
    registers[libc::REG_RSP as usize] = stack + 8;
    registers[libc::REG_R12 as usize] = 0;
    // A copy that runs backwards may have set it, and a function must return with it clear.
    registers[libc::REG_EFL as usize] &= !DIRECTION_FLAG;
    true
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn load_32(address: usize) -> u64 {
    naked_asm!("mov eax, [rdi]", "ret")
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn load_64(address: usize) -> u64 {
    naked_asm!("mov rax, [rdi]", "ret")
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn compare_swap_32(address: usize, old: u64, new: u64) -> u64 {
    naked_asm!("mov eax, esi", "lock cmpxchg [rdi], edx", "ret")
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn compare_swap_64(address: usize, old: u64, new: u64) -> u64 {
    naked_asm!("mov rax, rsi", "lock cmpxchg [rdi], rdx", "ret")
}
