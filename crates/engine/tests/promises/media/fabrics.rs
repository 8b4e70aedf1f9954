//! A fabric's device that cannot take a region refuses its exports, and the bytes are staged instead.

use polyrail_lab::alone;

use crate::support::*;

fn mixed_memory_arrives() {
    for rail in [Rail::OFI, Rail::UCX] {
        let pair = rail.pair();
        for (near, far) in
            [(Memory::Caller, Memory::Memfd), (Memory::Memfd, Memory::Caller), (Memory::Caller, Memory::Caller)]
        {
            for len in [100, 3 * MIB] {
                let (local, far) = (Buffer::new(&pair.engine, near, len, 1), pair.remote.buffer(far, len, 2));
                Pair::round_trip(&pair.peer, &local, &far, 0);
                far.assert_holds(100);
            }
        }
    }
}

#[test]
fn files_and_gpu_memory_cross_both_fabrics() {
    if has_library(Rail::OFI.transport) && has_library(Rail::UCX.transport) {
        alone(|| {
            for medium in [Medium::File, Medium::Gpu] {
                medium.choose();
                alone(mixed_memory_arrives);
            }
        });
    }
}
