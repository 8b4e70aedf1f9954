//! A staged transfer between GPUs against the slower of its rail and a pinned copy.

use std::ffi::{CStr, c_void};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::{medians, rate, share};

const PINNED: usize = 64 << 20;
const COPIES: usize = 16;
const ROUNDS: usize = 3;

pub fn run(host: Option<&String>) {
    let [to_gpu, from_gpu] = pinned_copies();
    println!("A pinned copy: {to_gpu:.2} GB/s to the GPU, and {from_gpu:.2} from it.\n");
    println!("| Range | Read of host memory, GB/s | Of GPU memory | Write of host memory | Of GPU memory |");
    println!("|---|---|---|---|---|");
    for size in ["32 KiB", "1 MiB"] {
        let [rail_read, rail_write, read, write] = medians(ROUNDS, || {
            let [[rail_read, rail_write], [read, write]] = ["engine", "gpu"].map(|memory| bench(host, size, memory));
            [rail_read, rail_write, read, write]
        });
        // Each byte leaves one GPU and enters another.
        let pinned = to_gpu.min(from_gpu);
        let (read, write) = (share(read, rail_read.min(pinned)), share(write, rail_write.min(pinned)));
        println!("| {size} | {rail_read:.2} | {read} | {rail_write:.2} | {write} |");
    }
    println!("\nShares are of the slower of the rail and a pinned copy. The target is 90%.");
}

/// GB/s of reads and of writes over TCP, which always stages.
fn bench(host: Option<&String>, size: &str, memory: &str) -> [f64; 2] {
    let mut command = Command::new(env!("CARGO_BIN_EXE_polyrail"));
    command.args(["bench", "--json", "--size", size, "--memory", memory]).args(host).env("POLYRAIL_TRANSPORTS", "tcp");
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command:?} failed");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    [0, 1].map(|case| report["cases"][case]["bytes_per_second"].as_f64().unwrap() / 1e9)
}

/// GB/s to the first GPU and from it, by the driver alone.
fn pinned_copies() -> [f64; 2] {
    let (mut context, mut device, mut host) = (0usize, 0usize, 0usize);
    // SAFETY: each call gets the arguments that CUDA documents, and both allocations last as the process does.
    unsafe {
        cuda(c"cuInit", [0; 3]);
        cuda(c"cuDevicePrimaryCtxRetain", [&raw mut context as _, 0, 0]);
        cuda(c"cuCtxPushCurrent_v2", [context, 0, 0]);
        cuda(c"cuMemAlloc_v2", [&raw mut device as _, PINNED, 0]);
        cuda(c"cuMemHostAlloc", [&raw mut host as _, PINNED, 1]);
        let copy = |to, from| {
            (0..COPIES).for_each(|_| cuda(c"cuMemcpy", [to, from, PINNED]));
            cuda(c"cuCtxSynchronize", [0; 3]);
        };
        medians(ROUNDS, || [(device, host), (host, device)].map(|(to, from)| rate(COPIES * PINNED, || copy(to, from))))
    }
}

/// # Safety
/// The function must take up to three integers or pointers, which these must suit.
unsafe fn cuda(name: &CStr, [first, second, third]: [usize; 3]) {
    // SAFETY: the names are terminated, surplus arguments in registers are ignored, and the caller vouches for the rest.
    let result = unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        assert!(!driver.is_null(), "there is no CUDA driver");
        let function = libc::dlsym(driver, name.as_ptr());
        assert!(!function.is_null(), "the driver has no {name:?}");
        std::mem::transmute::<*mut c_void, extern "C" fn(usize, usize, usize) -> i32>(function)(first, second, third)
    };
    assert_eq!(result, 0, "{name:?} failed");
}
