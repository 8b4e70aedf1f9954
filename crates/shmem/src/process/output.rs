//! The C program's buffered output.

unsafe extern "C" {
    fn __fbufsize(stream: *mut libc::FILE) -> usize;
    static stdout: *mut libc::FILE;
}

/// PEs that share a pipe would otherwise cut each other's lines, and one that is killed would lose its last.
pub fn buffer_output_by_lines() {
    // SAFETY: the C library locks the stream, and allows this at any time.
    unsafe {
        let is_unbuffered = __fbufsize(stdout) == 1;
        if !is_unbuffered {
            libc::fflush(stdout);
            libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0);
        }
    }
}

pub fn flush_output() {
    // SAFETY: the C library locks its streams. Standard output goes first, in case another stream's lock is held.
    unsafe {
        libc::fflush(stdout);
        libc::fflush(std::ptr::null_mut());
    }
}
