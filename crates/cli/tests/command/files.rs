use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use polyrail::{Engine, Rights};

use crate::support::*;

const CHUNK: u64 = 4 << 20;
/// Too long to be pulled before a test steps in. The file is sparse.
const ENDLESS: u64 = 64 << 30;

#[test]
fn a_tree_arrives_exactly_over_each_transport() {
    let (scratch, model, _) = folders();
    for len in [0, 1, 64 << 10, (64 << 10) + 1, CHUNK - 1, CHUNK, CHUNK + 1, 5 * CHUNK + 3] {
        write_random(model.join(format!("sizes/{len}")), len);
    }
    for name in [&b"caf\xe9"[..], b"line\nbreak", b"-rf", b"a b", b".hidden", b"a.b", b"a/b/c/d", &[b'n'; 255]] {
        write_random(model.join(OsStr::from_bytes(name)), 100);
    }
    fs::create_dir_all(model.join("empty/too")).unwrap();
    let server = Listener::serve(&model);
    for transports in ["host,tcp", "tcp"] {
        let out = scratch.path().join("new").join(transports);
        let report = json(polyrail("pull -o").arg(&out).arg(&server.address).env("POLYRAIL_TRANSPORTS", transports));
        assert_same(&model, &out.join("model"));
        let bytes: usize = tree(&model).values().flatten().map(Vec::len).sum();
        assert_eq!((report["files"].as_u64(), report["bytes"].as_u64()), (Some(16), Some(bytes as u64)));
    }
}

#[test]
fn many_small_files_need_few_descriptors_and_mappings() {
    let (_scratch, model, out) = folders();
    (0..10_000).for_each(|index| write_random(model.join(format!("{}/{index}", index % 100)), index % 1500));
    let limited = |words| with_words(in_shell("ulimit -n 128"), words);
    let server = Listener::start(limited("serve --listen 127.0.0.1:0").arg(&model));
    assert!(fs::read_to_string(format!("/proc/{}/maps", server.process.id())).unwrap().lines().count() < 1000);
    succeed(limited("pull").arg(&server.address).current_dir(&out));
    assert_same(&model, &out.join("model"));
}

/// The command, run after a line of shell.
fn in_shell(setup: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"{setup} && exec "$0" "$@""#), BINARY]);
    command
}

#[test]
fn names_choose_what_is_pulled_and_listed() {
    let (_scratch, model, out) = folders();
    ["a/x", "a/y", "ab", "b/c/z", "b/w", "bell\x07"].iter().for_each(|name| write_random(model.join(name), 5));
    let server = Listener::serve(&model);

    assert!(succeed(server.pull_into(&out).arg("--list")).contains(r"5 B  model/bell\u{7}"));
    let listed = json(server.pull_into(&out).args(["--list", "model/ab"]));
    assert_eq!(listed["entries"][1], serde_json::json!({ "name": "model/ab", "kind": "file", "bytes": 5 }));
    for name in ["a", "model/nothing", "/model", "../model"] {
        refuse(server.pull_into(&out).args(["model/ab", name]), 1, &format!("nothing named \"{name}\""));
    }
    assert!(names(&out).is_empty());

    succeed(server.pull_into(&out).args(["./model/a/", "model/b/c/z", "model/a/x"]));
    assert_eq!(names(&out.join("model")), ["a", "a/x", "a/y", "b", "b/c", "b/c/z"]);
}

#[test]
fn links_arrive_as_files_and_loops_are_skipped() {
    let (scratch, model, out) = folders();
    write_random(scratch.path().join("blobs/3f2a"), 200_000);
    let links =
        [("weights", "../blobs/3f2a"), ("all", "../blobs"), ("here", "."), ("up", ".."), ("me", "me"), ("gone", "no")];
    links.iter().for_each(|(name, target)| symlink(target, model.join(name)).unwrap());
    symlink("../model", scratch.path().join("blobs/back")).unwrap();
    UnixListener::bind(model.join("socket")).unwrap();

    let server = Listener::start(polyrail("serve --follow-links --listen 127.0.0.1:0").arg(&model));
    succeed(&mut server.pull_into(&out));
    assert_eq!(names(&out.join("model")), ["all", "all/3f2a", "weights"]);
    assert!(!out.join("model/weights").is_symlink());
    assert!(fs::read(out.join("model/weights")).unwrap() == fs::read(model.join("weights")).unwrap());
    let (_, warnings) = stop(server.process, libc::SIGINT);
    for skipped in ["all/back", "here", "up", "me", "gone", "socket"] {
        assert!(warnings.contains(&format!("skipping {}:", model.join(skipped).display())), "{warnings}");
    }
}

#[test]
fn links_are_followed_only_within_what_is_served() {
    let (scratch, model, out) = folders();
    let path = |name: &str| scratch.path().join(name);
    for file in ["model/sub/inner", "notes", "home/key", "blobs/key", "model-private/key"] {
        write_random(path(file), 10);
    }
    symlink("model", path("alias")).unwrap();
    let followed = [("a", "sub/inner"), ("b", "sub"), ("c", "../notes"), ("d", "../home/../alias/sub/inner")];
    let skipped =
        [("e", "../home"), ("f", "../home/key"), ("g", "f"), ("h", "../blobs/key"), ("i", "../model-private")];
    for (name, target) in followed.iter().chain(&skipped) {
        symlink(target, model.join(name)).unwrap();
    }

    let server = Listener::start(polyrail("serve --listen 127.0.0.1:0 alias notes").current_dir(&scratch));
    succeed(&mut server.pull_into(&out));
    assert_eq!(names(&out.join("alias")), ["a", "b", "b/inner", "c", "d", "sub", "sub/inner"]);
    assert_eq!(fs::read(out.join("alias/c")).unwrap(), fs::read(path("notes")).unwrap());
    let (_, warnings) = stop(server.process, libc::SIGINT);
    for (name, _) in skipped {
        assert!(warnings.contains(&format!("skipping alias/{name}: it leads outside what is served")), "{warnings}");
    }
}

#[test]
fn a_hugging_face_snapshot_is_served_with_its_own_blobs_and_nothing_else_of_the_cache() {
    let (scratch, _, out) = folders();
    let path = |name: &str| scratch.path().join(name);
    for file in ["token", "hub/blobs/5e/5e11", "hub/models--a/blobs/3f2a", "hub/models--b/blobs/77c0"] {
        write_random(path(file), 10);
    }
    symlink("../../blobs/5e/5e11", path("hub/models--a/blobs/shared")).unwrap();
    symlink("../../../token", path("hub/models--a/blobs/escape")).unwrap();
    let snapshot = path("hub/models--a/snapshots/main");
    fs::create_dir_all(snapshot.join("sub")).unwrap();
    let links = [
        ("own", "../../blobs/3f2a"),
        ("sub/own", "../../../blobs/3f2a"),
        ("shared", "../../blobs/shared"),
        ("escape", "../../blobs/escape"),
        ("every-blob", "../../../blobs"),
        ("foreign", "../../../models--b/blobs/77c0"),
    ];
    for (name, target) in links {
        symlink(target, snapshot.join(name)).unwrap();
    }

    succeed(&mut Listener::serve(&snapshot).pull_into(&out));
    assert_eq!(names(&out.join("main")), ["own", "shared", "sub", "sub/own"]);
    assert_eq!(fs::read(out.join("main/shared")).unwrap(), fs::read(path("hub/blobs/5e/5e11")).unwrap());
}

#[test]
fn a_listener_raises_its_soft_limit_on_descriptors() {
    let listener =
        Listener::start(&mut with_words(in_shell("ulimit -Sn 64 && ulimit -Hn 512"), "bench --listen 127.0.0.1:0"));
    let limits = fs::read_to_string(format!("/proc/{}/limits", listener.process.id())).unwrap();
    let open_files = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    assert_eq!(open_files.split_whitespace().collect::<Vec<_>>(), ["512", "512", "files"]);
}

#[test]
fn permissions_are_kept_within_the_umask_without_special_bits() {
    let (_scratch, model, out) = folders();
    let modes = [("run", 0o755, 0o755), ("key", 0o400, 0o400), ("open", 0o666, 0o644), ("suid", 0o6755, 0o755)];
    modes.iter().for_each(|(name, ..)| write_random(model.join(name), 10));
    fs::create_dir(model.join("locked")).unwrap();
    let modes = [&modes[..], &[("locked", 0o550, 0o750)]].concat();
    modes
        .iter()
        .for_each(|(name, mode, _)| fs::set_permissions(model.join(name), Permissions::from_mode(*mode)).unwrap());
    let server = Listener::serve(&model);
    for _first_then_replacing in 0..2 {
        succeed(with_words(in_shell("umask 022"), "pull").arg(&server.address).current_dir(&out));
        for (name, _, expected) in &modes {
            assert_eq!(fs::metadata(out.join("model").join(name)).unwrap().mode() & 0o7777, *expected, "{name}");
        }
    }
}

#[test]
fn serve_refuses_paths_that_it_cannot_offer() {
    let (scratch, model, out) = folders();
    fs::create_dir(out.join("model")).unwrap();
    let serve = || polyrail("serve --listen 127.0.0.1:0");
    refuse(serve().arg(scratch.path().join("absent")), 1, "absent: No such file");
    refuse(serve().arg("/dev/null"), 1, "neither a file nor a folder");
    refuse(serve().arg(&model).arg(out.join("model")), 1, "would both be served as model");
    let server = Listener::start(serve().arg(".").current_dir(&model));
    assert_eq!(json(server.pull_into(&out).arg("--list"))["entries"][0]["name"], "model");
}

#[test]
fn links_in_the_output_folder_are_not_followed() {
    let (scratch, model, out) = folders();
    let outside = scratch.path().join("outside");
    ["hard", "soft", "sub/victim"].iter().for_each(|name| write_random(model.join(name), 10));
    write_random(outside.join("victim"), 10);
    let untouched = tree(&outside);
    fs::create_dir(out.join("model")).unwrap();
    fs::hard_link(outside.join("victim"), out.join("model/hard")).unwrap();
    symlink(outside.join("victim"), out.join("model/soft")).unwrap();
    symlink(&outside, out.join("model/sub")).unwrap();

    let server = Listener::serve(&model);
    refuse(&mut server.pull_into(&out), 1, "model/sub: a file or symbolic link is where a folder should be");
    fs::remove_file(out.join("model/sub")).unwrap();
    succeed(&mut server.pull_into(&out));
    assert_same(&model, &out.join("model"));
    assert_eq!(tree(&outside), untouched);
}

#[test]
fn names_from_the_peer_cannot_leave_the_output_folder() {
    let (scratch, _, out) = folders();
    for name in [Path::new("../escaped"), &scratch.path().join("escaped")] {
        let name = name.as_os_str().as_bytes();
        let empty_file = [&[1, 0xa4, 1], &(name.len() as u16).to_le_bytes()[..], name, &[0; 24]].concat();
        let mock = Engine::builder().listen("127.0.0.1").start().unwrap();
        let _regions = [("manifest", empty_file), ("polyrail serve 1", vec![0; 4096])].map(|(label, bytes)| {
            let region = mock.register(bytes, Rights::Read).unwrap();
            region.set_label(label).unwrap();
            region
        });
        refuse(polyrail("pull").arg(mock.address().to_string()).current_dir(&out), 1, "not a plain relative name");
        assert_eq!(names(scratch.path()), ["model", "out"]);
    }
}

#[test]
fn files_that_changed_while_served_are_left_out_and_the_rest_arrive() {
    let (_scratch, model, out) = folders();
    let changed = ["edited", "grown", "removed", "replaced", "shrunk", "small"];
    ["before", "edited", "grown", "kept", "removed", "replaced", "z"]
        .iter()
        .for_each(|name| write_random(model.join(name), 100_000));
    write_random(model.join("shrunk"), 3 * CHUNK);
    write_random(model.join("small"), 10);
    let server = Listener::serve(&model);

    let open = |name| File::options().write(true).open(model.join(name)).unwrap();
    open("edited").write_all_at(b"new", 5).unwrap();
    open("grown").set_len(200_000).unwrap();
    open("shrunk").set_len(5).unwrap();
    open("small").write_all_at(b"new", 5).unwrap();
    fs::rename(model.join("removed"), model.join("replaced")).unwrap();

    for transports in ["host,tcp", "tcp"] {
        let (_, complaints) = finish(server.pull_into(&out).env("POLYRAIL_TRANSPORTS", transports), 1);
        changed
            .iter()
            .for_each(|name| assert!(complaints.contains(&format!("model/{name} has changed")), "{complaints}"));
        assert_eq!(names(&out.join("model")), ["before", "kept", "z"]);
        tree(&out)
            .iter()
            .skip(1)
            .for_each(|(name, bytes)| assert!(*bytes == fs::read(model.with_file_name(name)).ok()));
        fs::remove_dir_all(out.join("model")).unwrap();
    }
}

#[test]
fn a_file_that_shrinks_during_a_pull_is_left_out() {
    for transports in ["host,tcp", "tcp"] {
        let (_scratch, model, out) = folders();
        let endless = File::create(model.join("endless")).unwrap();
        endless.set_len(ENDLESS).unwrap();
        write_random(model.join("later"), 100_000);
        let server = Listener::serve(&model);
        let pull = start(server.pull_into(&out).env("POLYRAIL_TRANSPORTS", transports));
        await_partial_file(&pull, &out);
        endless.set_len(1).unwrap();
        let (status, complaints) = outcome(pull);
        assert!(status == Some(1) && complaints.contains("model/endless has changed"), "{complaints}");
        fs::remove_file(model.join("endless")).unwrap();
        assert_same(&model, &out.join("model"));
    }
}

#[test]
fn an_interrupted_pull_keeps_the_old_file_and_leaves_no_new_one() {
    let (_scratch, model, out) = folders();
    File::create(model.join("endless")).unwrap().set_len(ENDLESS).unwrap();
    write_random(out.join("endless"), 10);
    let before = tree(&out);
    let server = Listener::serve(&model.join("endless"));
    let begin = || {
        let pull = start(server.pull_into(&out).env("POLYRAIL_TIMEOUT", "3"));
        await_partial_file(&pull, &out);
        pull
    };
    for (signal, status) in [(libc::SIGINT, 130), (libc::SIGTERM, 143)] {
        assert_eq!(stop(begin(), signal), (Some(status), "polyrail: interrupted\n".into()));
        assert_eq!(tree(&out), before);
    }

    let pull = begin();
    assert_eq!(stop(server.process, libc::SIGTERM).0, Some(0));
    let (status, complaint) = outcome(pull);
    assert!(status == Some(1) && complaint.contains("cannot pull endless"), "{complaint}");
    assert_eq!(tree(&out), before);
}

#[test]
fn a_killed_pull_leaves_no_file_under_its_name() {
    let (_scratch, model, out) = folders();
    File::create(model.join("endless")).unwrap().set_len(ENDLESS).unwrap();
    let server = Listener::serve(&model.join("endless"));
    let pull = start(&mut server.pull_into(&out));
    await_partial_file(&pull, &out);
    assert_eq!(stop(pull, libc::SIGKILL).0, None);
    assert!(names(&out).iter().all(|name| name.starts_with(".polyrail-") && name.ends_with(".part")));
}

#[test]
fn a_full_disk_is_named_and_holds_only_whole_files() {
    let (_scratch, model, out) = folders();
    let on_small_disk = |script: &str| {
        let mut command = with_words(Command::new("unshare"), "--mount sh -c");
        command.arg(format!(r#"mount -t tmpfs -o size=1m small "$1" && cd "$1" && {script}"#)).arg(BINARY).arg(&out);
        command
    };
    if !on_small_disk("true").output().is_ok_and(|output| output.status.success()) {
        return polyrail_lab::skip("mounting a small disk needs root and unshare");
    }
    write_random(model.join("fits"), 100_000);
    write_random(model.join("overflows"), 2 << 20);
    let server = Listener::serve(&model);
    let script = format!(r#"{{ "$0" pull {}; status=$?; ls -A model; exit $status; }}"#, server.address);
    let (left, complaint) = finish(&mut on_small_disk(&script), 1);
    assert!(complaint.contains("cannot write model/overflows: No space left"), "{complaint}");
    assert_eq!(left, "fits\n");
}
