//! Stands between one party and a server of the test's, to hold up or cut what passes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

pub struct Proxy {
    pub address: String,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    gates: Mutex<Gates>,
    changed: Condvar,
}

#[derive(Default)]
struct Gates {
    holds_questions: bool,
    holds_answers: bool,
    is_over: bool,
    streams: Vec<TcpStream>,
    questions: Vec<u8>,
}

impl Proxy {
    pub fn to(server: &str) -> Proxy {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Proxy { address: listener.local_addr().unwrap().to_string(), shared: Arc::default() };
        let (shared, server) = (proxy.shared.clone(), server.to_owned());
        thread::spawn(move || {
            for caller in listener.incoming().flatten().take_while(|_| !shared.gates.lock().unwrap().is_over) {
                let Ok(server) = TcpStream::connect(&server) else { continue };
                for (from, to, is_answer) in [(&caller, &server, false), (&server, &caller, true)] {
                    let (from, to, shared) = (from.try_clone().unwrap(), to.try_clone().unwrap(), shared.clone());
                    shared.gates.lock().unwrap().streams.push(from.try_clone().unwrap());
                    thread::spawn(move || shared.relay(from, to, is_answer));
                }
            }
        });
        proxy
    }

    pub fn hold_answers(&self) {
        self.change(|gates| gates.holds_answers = true);
    }

    /// Nothing passes, not even the end of a connection.
    pub fn hold_everything(&self) {
        self.change(|gates| (gates.holds_questions, gates.holds_answers) = (true, true));
    }

    pub fn release(&self) {
        self.change(|gates| (gates.holds_questions, gates.holds_answers) = (false, false));
    }

    /// Ends every connection, and loses what is being held.
    pub fn cut(&self) {
        self.change(|gates| gates.streams.drain(..).for_each(|stream| _ = stream.shutdown(Shutdown::Both)));
    }

    /// Whether these bytes have passed towards the server.
    pub fn has_carried(&self, bytes: &[u8]) -> bool {
        self.shared.gates.lock().unwrap().questions.windows(bytes.len()).any(|passed| passed == bytes)
    }

    fn change(&self, change: impl FnOnce(&mut Gates)) {
        change(&mut self.shared.gates.lock().unwrap());
        self.shared.changed.notify_all();
    }
}

impl Shared {
    fn relay(&self, mut from: TcpStream, mut to: TcpStream, is_answer: bool) {
        let is_held = |gates: &mut Gates| if is_answer { gates.holds_answers } else { gates.holds_questions };
        let mut buffer = vec![0; 1 << 16];
        let _ = to.set_nodelay(true);
        loop {
            let len = from.read(&mut buffer).unwrap_or(0);
            drop(self.changed.wait_while(self.gates.lock().unwrap(), is_held));
            if !is_answer {
                self.gates.lock().unwrap().questions.extend(&buffer[..len]);
            }
            if len == 0 || to.write_all(&buffer[..len]).is_err() {
                let _ = to.shutdown(Shutdown::Write);
                return;
            }
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.change(|gates| gates.is_over = true);
        self.cut();
        self.release();
        let _ = TcpStream::connect(&self.address);
    }
}
