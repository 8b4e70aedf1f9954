//! No setting is misread, and no allocation passes the control group's limit.

use polyrail::{Allocator, ErrorKind, Rights, Settings};
use polyrail_lab::{alone, in_lab};

use crate::support::*;

/// Only for a test that runs alone, before it starts an engine.
fn read_with(name: &str, value: &str) -> polyrail::Result<Settings> {
    // SAFETY: the process has one thread.
    unsafe { std::env::set_var(name, value) };
    let settings = Settings::from_env();
    // SAFETY: as above.
    unsafe { std::env::remove_var(name) };
    settings
}

#[test]
fn a_value_that_makes_no_sense_is_an_error_that_names_its_variable() {
    alone(|| {
        for (name, value) in [
            ("POLYRAIL_LOG", "verbose"),
            ("POLYRAIL_LOG", "polyrail=loud"),
            ("POLYRAIL_NO_TOKEN", "secret"),
            ("POLYRAIL_RAILS", ","),
            ("POLYRAIL_TRANSPORTS", ", ,"),
        ] {
            let error = fails(ErrorKind::Invalid, read_with(name, value));
            assert_names(&error, name);
            assert!(!error.to_string().contains("secret"));
        }
        for (value, expected) in [("1", true), ("TRUE", true), ("0", false), ("false", false), ("", false)] {
            assert_eq!(read_with("POLYRAIL_NO_TOKEN", value).unwrap().no_token, expected);
        }
    });
}

#[test]
fn the_level_warning_shows_warnings() {
    alone(|| {
        // SAFETY: the process has one thread.
        unsafe { std::env::set_var("POLYRAIL_LOG", "WARNING") };
        polyrail::init_logging();
        assert!(log::log_enabled!(target: "polyrail", log::Level::Warn));
        assert!(!log::log_enabled!(target: "polyrail", log::Level::Info));
        Settings::from_env().unwrap();
    });
}

#[test]
fn a_token_is_trimmed_however_it_is_given_and_never_shown() {
    let with = |token: &str, no_token| Setup { token: Some(token.to_owned()), no_token, ..Rail::TCP.setup() };
    let (near, far) = (with("secret\n", false).start(), with(" secret", false).start());
    done(near.connect(&far.address().to_string()).unwrap().ping());
    fails(ErrorKind::Invalid, with(" \n", false).builder().start());

    let both = fails(ErrorKind::Invalid, with("secret", true).builder().start());
    assert_names(&both, "POLYRAIL_TOKEN");
    assert_names(&both, "POLYRAIL_NO_TOKEN");
    let in_url = fails(ErrorKind::BadAddress, near.connect("tcp://user:secret@localhost:7000"));
    for shown in [both.to_string(), in_url.to_string(), format!("{:?}", with("secret", false).builder())] {
        assert!(!shown.contains("secret"), "{shown}");
    }
}

/// Writes a root group of both versions, with a limit of 64 MiB. Its usage does not follow what is allocated.
fn pretend_usage(used: usize, page_cache: usize, shmem: usize) {
    let (limit, cache) = (64 * MIB, page_cache + shmem);
    for (file, text) in [
        ("memory.max", limit.to_string()),
        ("memory.current", used.to_string()),
        ("memory.stat", format!("file {cache}\nshmem {shmem}\ninactive_file {page_cache}\n")),
        ("memory/memory.limit_in_bytes", limit.to_string()),
        ("memory/memory.usage_in_bytes", used.to_string()),
        ("memory/memory.stat", format!("total_cache {cache}\ntotal_shmem {shmem}\n")),
    ] {
        std::fs::write(format!("/sys/fs/cgroup/{file}"), text).unwrap();
    }
}

#[test]
fn allocations_count_against_what_the_control_group_has_left() {
    in_lab(|lab| {
        // This also gives the process mounts of its own.
        lab.bare_host().enter();
        // SAFETY: the strings are terminated.
        let mounted = unsafe {
            libc::mount(c"tmpfs".as_ptr(), c"/sys/fs/cgroup".as_ptr(), c"tmpfs".as_ptr(), 0, std::ptr::null())
        };
        assert_eq!(mounted, 0);
        std::fs::create_dir("/sys/fs/cgroup/memory").unwrap();
        let engine = Setup::loopback().start();
        let allocate = |len| engine.allocate(len, Rights::None);
        let refused = |result| assert_names(fails(ErrorKind::System, result), 64 * MIB);

        pretend_usage(50 * MIB, 0, 40 * MIB);
        refused(allocate(20 * MIB));
        allocate(10 * MIB).unwrap();
        pretend_usage(50 * MIB, 40 * MIB, 0);
        allocate(50 * MIB).unwrap();
        refused(allocate(60 * MIB));

        pretend_usage(10 * MIB, 0, 0);
        let untouched = engine.allocate_mappable(Allocator::Memfd, 30 * MIB).unwrap();
        refused(engine.allocate_mappable(Allocator::Memfd, 30 * MIB));
        refused(allocate(30 * MIB));
        drop(untouched);
        let _held = allocate(40 * MIB).unwrap();
        refused(allocate(40 * MIB));
        let small: Vec<_> = (0..200).map_while(|_| allocate(256 * KIB).ok()).collect();
        assert!((96..=100).contains(&small.len()), "{}", small.len());
    });
}
