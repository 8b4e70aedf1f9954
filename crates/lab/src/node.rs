//! Runs pieces of a test in other processes.
//!
//! A node is a second copy of the running executable, diverted before `main` into a loop that serves calls. Both copies
//! hold the same code, so a function is named by its distance from a fixed one, and only arguments need encoding.

use std::any::Any;
use std::io::{BufRead, BufReader, Write};
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::process::die_with_parent;
use crate::{Host, Lab, Process};

const EXECUTABLE: &str = "/proc/self/exe";
const MARK: &str = "LAB_NODE";
const PATIENCE: Duration = Duration::from_secs(120);

type State = Option<Box<dyn Any>>;
type Adapter = fn(&mut State, usize, &str) -> String;

/// A process that keeps an `S` and runs closures on it, one at a time. It is killed when this is dropped.
///
/// A node starts as a C program does: in particular `SIGPIPE` is not ignored.
pub struct Node<S> {
    process: Process,
    channel: UnixStream,
    state: PhantomData<fn(S)>,
}

/// The result of a call that is still running. Take it before the next call to that node.
#[must_use]
pub struct Reply<'a, R> {
    channel: &'a UnixStream,
    result: PhantomData<R>,
}

impl<S: Default + 'static> Node<S> {
    /// A node in this process's own network namespace, which needs no root. Keep it to loopback.
    pub fn local() -> Node<S> {
        let mut command = Command::new(EXECUTABLE);
        // SAFETY: it makes one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(die_with_parent) };
        Node::spawn(command)
    }

    /// A node on `host`.
    pub fn on(host: &Host) -> Node<S> {
        Node::spawn(host.command(EXECUTABLE))
    }

    fn spawn(mut command: Command) -> Node<S> {
        let (channel, theirs) = UnixStream::pair().expect("cannot make a socket pair");
        channel.set_read_timeout(Some(PATIENCE)).expect("the time-out is not zero");
        let process = Process::spawn(command.env(MARK, "1").stdin(OwnedFd::from(theirs)));
        Node { process, channel, state: PhantomData }
    }

    /// Runs `body` in the node. It can capture nothing, so what it needs goes in `arguments`. Its panic is ours.
    #[track_caller]
    pub fn call<A, R>(&self, arguments: A, body: fn(&mut S, A) -> R) -> R
    where
        A: Serialize + DeserializeOwned,
        R: Serialize + DeserializeOwned,
    {
        self.start(arguments, body).wait()
    }

    /// Like [`Node::call`], without waiting.
    #[track_caller]
    pub fn start<A, R>(&self, arguments: A, body: fn(&mut S, A) -> R) -> Reply<'_, R>
    where
        A: Serialize + DeserializeOwned,
        R: Serialize + DeserializeOwned,
    {
        let adapter: Adapter = adapt::<S, A, R>;
        let call = (distance(adapter as usize), distance(body as usize), encode(&arguments));
        (&self.channel).write_all(encode(&call).as_bytes()).expect("the node died");
        Reply { channel: &self.channel, result: PhantomData }
    }

    /// Waits for the node to end, after a signal or a call that exits.
    #[track_caller]
    pub fn wait(self) -> ExitStatus {
        self.process.wait()
    }
}

impl<S> Deref for Node<S> {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl<R: DeserializeOwned> Reply<'_, R> {
    /// Waits for the result.
    #[track_caller]
    pub fn wait(self) -> R {
        let mut line = String::new();
        let length = BufReader::new(self.channel).read_line(&mut line).expect("the node does not answer");
        assert!(length > 0, "the node died");
        match decode::<Result<String, String>>(&line) {
            Ok(result) => decode(&result),
            Err(message) => panic!("in a node: {message}"),
        }
    }
}

/// Runs a whole test in a process of its own, where it may fork, lose system calls or count its descriptors.
#[track_caller]
pub fn alone(test: fn()) {
    Node::<()>::local().call(distance(test as usize), |(), test| {
        // SAFETY: the distance was measured to a function of this type, in the same executable.
        unsafe { std::mem::transmute::<usize, fn()>(origin().wrapping_add(test))() }
    })
}

/// Like [`alone`], with a lab, so that the test can [enter](Host::enter) a host. Skips as [`Lab::new`] does.
#[track_caller]
pub fn in_lab(test: fn(&mut Lab)) {
    if Lab::new().is_some() {
        Node::<()>::local().call(distance(test as usize), |(), test| {
            // SAFETY: the distance was measured to a function of this type, in the same executable.
            let test = unsafe { std::mem::transmute::<usize, fn(&mut Lab)>(origin().wrapping_add(test)) };
            test(&mut Lab::new().expect("it worked a moment ago"));
        })
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = serve_if_node;

fn origin() -> usize {
    BEFORE_MAIN as usize
}

fn distance(function: usize) -> usize {
    function.wrapping_sub(origin())
}

extern "C" fn serve_if_node() {
    if std::env::var_os(MARK).is_none() {
        return;
    }
    // SAFETY: `Node::spawn` made standard input a socket, and nothing else uses it.
    let channel = unsafe { UnixStream::from_raw_fd(0) };
    let mut state = None;
    for line in BufReader::new(&channel).lines().map_while(Result::ok) {
        let (adapter, body, arguments): (usize, usize, String) = decode(&line);
        // SAFETY: `Node::start` measured this distance to an `Adapter`, in the same executable.
        let adapter = unsafe { std::mem::transmute::<usize, Adapter>(origin().wrapping_add(adapter)) };
        let result = catch_unwind(AssertUnwindSafe(|| adapter(&mut state, origin().wrapping_add(body), &arguments)));
        if (&channel).write_all(encode(&result.map_err(panic_message)).as_bytes()).is_err() {
            break;
        }
    }
    std::process::exit(0);
}

fn adapt<S: Default + 'static, A: DeserializeOwned, R: Serialize>(
    state: &mut State,
    body: usize,
    arguments: &str,
) -> String {
    // SAFETY: `Node::start` chose this adapter for the type of `body`.
    let body = unsafe { std::mem::transmute::<usize, fn(&mut S, A) -> R>(body) };
    let state = state.get_or_insert_with(|| Box::new(S::default())).downcast_mut().expect("a node has one state");
    encode(&body(state, decode(arguments)))
}

fn panic_message(panic: Box<dyn Any + Send>) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    text.unwrap_or("a panic").to_owned()
}

fn encode(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the value cannot be encoded") + "\n"
}

fn decode<T: DeserializeOwned>(line: &str) -> T {
    serde_json::from_str(line).expect("a reply was left untaken")
}
