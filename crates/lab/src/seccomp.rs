//! Takes system calls away, as a container's profile does.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, c_ulong, sock_filter, sock_fprog};

/// Makes `calls` fail with `EPERM` in every thread of this process, for good. Meant for a [`Node`](crate::Node).
pub fn forbid_system_calls(calls: &[c_long]) {
    let step = |code: u32, skip_if_false, k| sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, std::mem::offset_of!(libc::seccomp_data, nr) as u32)];
    for &call in calls {
        filter.push(step(BPF_JMP | BPF_JEQ | BPF_K, 1, call as u32));
        filter.push(step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    }
    filter.push(step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW));
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let (on, unused): (c_ulong, c_ulong) = (1, 0);
    // SAFETY: `program` and `filter` outlive the call, which copies them.
    let status = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused);
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC, &program)
    };
    assert_eq!(status, 0, "cannot install a seccomp filter: {}", std::io::Error::last_os_error());
}
