use std::net::TcpListener;
use std::process::Stdio;

use crate::support::*;

#[test]
fn help_teaches_by_example() {
    assert!(succeed(&mut polyrail("--help")).contains("POLYRAIL_TOKEN"));
    refuse(&mut polyrail(""), 2, "Start here");
    for command in ["bench", "serve", "pull", "rails"] {
        let help = succeed(polyrail(command).arg("--help"));
        assert!(help.split_once("Examples:").unwrap().1.contains(&format!("polyrail {command}")));
        assert!(help.contains("--json"));
    }
}

#[test]
fn bad_arguments_are_named() {
    for size in ["-5", "50%", "", "0", "99999999999999999999", "17000000T", "4X"] {
        refuse(polyrail("bench --size").arg(size), 2, "--size");
        refuse(polyrail("bench --pool").arg(size), 2, "--pool");
    }
    for seconds in ["-1", "0", "nan", "inf", "1e300", "soon"] {
        refuse(polyrail("bench --seconds").arg(seconds), 2, "--seconds");
    }
    refuse(&mut polyrail("bench --ranges 0"), 2, "--ranges");
    refuse(&mut polyrail("bench --in-flight 0"), 2, "--in-flight");
    refuse(&mut polyrail("bench --op copy"), 2, "read, write");
    refuse(&mut polyrail("bench --listen 127.0.0.1:0 --pool 1G"), 2, "cannot be used with");
    refuse(&mut polyrail("bench --size 4K --ranges 1000000"), 1, "too small for 1000000 ranges of 4 KiB");
    refuse(&mut polyrail("bench --pool 1000T"), 1, "available memory");
    refuse(&mut polyrail("pul"), 2, "'pull'");
    refuse(&mut polyrail("pull 127.0.0.1:port"), 1, "127.0.0.1:port");
    refuse(&mut polyrail("pull 127.0.0.1:70000"), 1, "70000");
    refuse(polyrail("bench").env("POLYRAIL_TRANSPORTS", "pigeon"), 1, "pigeon");
}

#[test]
fn arguments_cannot_steer_the_terminal() {
    let clear = "\x1b[2J";
    let misuse = finish(polyrail("bench --size").arg(clear), 2).1;
    let failure = finish(polyrail("serve --listen 127.0.0.1:0").arg(clear), 1).1;
    assert!(!misuse.contains('\x1b') && failure.contains(r"\u{1b}[2J"), "{misuse:?} {failure:?}");
}

#[test]
fn a_closed_output_ends_the_command_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(finish(polyrail("--help").stdout(Stdio::from(writer)), 141).1, "");
}

#[test]
fn a_taken_port_is_named() {
    let taken = TcpListener::bind(ANY_LOOPBACK_PORT).unwrap();
    let address = taken.local_addr().unwrap().to_string();
    refuse(polyrail("bench --listen").arg(&address), 1, &address);
}

#[test]
fn a_peer_that_runs_the_other_command_is_named() {
    let (_scratch, model, out) = folders();
    refuse(&mut Listener::bench().pull_into(&out), 1, "running `polyrail bench --listen`, not `polyrail serve`");
    let server = Listener::serve(&model);
    refuse(polyrail("bench --pool 1M").arg(&server.address), 1, "running `polyrail serve`, not");
}

#[test]
fn a_signal_ends_a_handshake_that_gets_no_answer() {
    let mute = TcpListener::bind(ANY_LOOPBACK_PORT).unwrap();
    let pull = start(polyrail("pull --list").arg(mute.local_addr().unwrap().to_string()));
    let _connection = mute.accept().unwrap();
    assert_eq!(stop(pull, libc::SIGINT).0, Some(130));
}

#[test]
fn the_token_must_match() {
    let (_scratch, model, out) = folders();
    write_random(model.join("a"), 10);
    let server = Listener::start(polyrail("serve --listen 127.0.0.1:0").arg(&model).env("POLYRAIL_TOKEN", "right"));
    refuse(&mut server.pull_into(&out), 1, "token");
    refuse(server.pull_into(&out).env("POLYRAIL_TOKEN", "wrong"), 1, "token");
    assert!(names(&out).is_empty());
    succeed(server.pull_into(&out).env("POLYRAIL_TOKEN", "right"));
    assert_same(&model, &out.join("model"));
}
