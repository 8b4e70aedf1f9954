use std::fs::{File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use polyrail::{Atomic, Batch, ErrorKind, RemoteRegion, Rights};
use polyrail_lab::alone;

use crate::support::*;

fn reopen(file: &File, options: &OpenOptions) -> File {
    options.open(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap()
}

#[test]
fn a_write_extends_a_file_and_a_read_past_its_end_is_an_error() {
    for rail in [Rail::TCP, Rail::HOST] {
        let (engine, file) = (rail.setup().start(), new_file(0));
        let region = engine.register_file(&file, 1000..1000 + MIB as u64, Rights::ReadWrite).unwrap();
        let (peer, far) = (engine.meet(&engine.card()).unwrap(), region.descriptor());
        let local = Buffer::new(&engine, Memory::Caller, MIB, 1);
        done(peer.write(&local, 0, &far, 0, 300_001));
        let mut stored = vec![0; 300_001];
        file.read_exact_at(&mut stored, 1000).unwrap();
        assert!(stored == pattern(1, 300_001) && file.metadata().unwrap().len() == 301_001);
        // The last lies within the file's last page, where a mapping would give zeros.
        for (offset, len) in [(0, MIB), (400_000, 8), (300_000, 2)] {
            assert_names(fails(ErrorKind::Fault, outcome(peer.read(&local, 0, &far, offset, len))), "end of its file");
        }
        assert_names(fails(ErrorKind::Fault, region.read_into(300_000, &mut [0; 2])), "no byte 301001");
        done(peer.read(&local, 0, &far, 0, 300_001));
    }
}

#[test]
fn a_full_disk_is_named_at_either_end_and_spoils_no_later_transfer() {
    for rail in [Rail::TCP, Rail::HOST] {
        let (pair, full) = (rail.pair(), OpenOptions::new().read(true).write(true).open("/dev/full").unwrap());
        let region = pair.engine.register_file(&full, 0..MIB as u64, Rights::ReadWrite).unwrap();
        let far = pair.remote.buffer(Memory::Memfd, MIB, 2);
        assert_names(fails(ErrorKind::Fault, outcome(Direction::Read.start(&pair.peer, &region, &far))), "no space");
        pair.remote.call((pair.engine.card().to_bytes(), region.descriptor().to_bytes()), |site, (card, file)| {
            let (peer, file) = (site.meet(&card), RemoteRegion::from_bytes(&file).unwrap());
            for len in [8, MIB] {
                let mut batch = Batch::write();
                batch.push(&site.buffers[0], 0, &file, 0, len).unwrap();
                batch.set_notification(Some(b"stored")).unwrap();
                assert_names(fails(ErrorKind::Fault, outcome(peer.submit(&batch))), "no space");
            }
        });
        assert!(pair.engine.try_notification().unwrap().is_none());
        assert_names(fails(ErrorKind::Fault, region.write_from(0, b"x")), "No space left");
        pair.assert_works();
    }
}

#[test]
fn what_cannot_be_a_file_region_is_refused_with_the_reason() {
    alone(|| {
        let (engine, file) = (Setup::loopback().start(), new_file(100));
        let refused = |file: &File, range, kind, why| {
            assert_names(fails(kind, engine.register_file(file, range, Rights::ReadWrite)), why);
        };
        refused(&reopen(&file, OpenOptions::new().read(true)), 0..100, ErrorKind::Denied, "not open for writing");
        refused(&reopen(&file, OpenOptions::new().append(true)), 0..100, ErrorKind::Invalid, "appending");
        refused(&File::open("/").unwrap(), 0..100, ErrorKind::Invalid, "folder");
        refused(&std::os::fd::OwnedFd::from(std::io::pipe().unwrap().1).into(), 0..1, ErrorKind::Invalid, "pipe");
        refused(&file, 0..u64::MAX, ErrorKind::Invalid, "no file has such a range");
        // SAFETY: it reads one local variable.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 4096, rlim_max: 4096 }) }, 0);
        refused(&file, 0..4097, ErrorKind::Invalid, "ulimit -f");
    });
}

#[test]
fn a_file_has_no_pointer_and_takes_no_atomic() {
    let engine = Setup::loopback().start();
    let region = engine.register_file(&new_file(128), 64..128, Rights::ReadWrite).unwrap();
    let (peer, add) = (engine.meet(&engine.card()).unwrap(), Atomic::Add(1u64));
    assert!(region.as_ptr().is_null() && region.gpu().is_none() && region.descriptor().address() == 64);
    assert_names(fails(ErrorKind::Invalid, region.atomic(0, add)), "not host memory");
    assert_names(fails(ErrorKind::Invalid, outcome(peer.atomic(&region.descriptor(), 0, add))), "not host memory");
    region.write_from(1, b"abc").unwrap();
    assert_eq!(region.into_vec().unwrap()[..5], *b"\0abc\0");
}
