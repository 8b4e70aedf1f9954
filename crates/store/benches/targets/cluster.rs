//! Clients, holders, and numbered objects by the million.

use std::ops::Range;
use std::time::Duration;

use polyrail::Settings;
use polyrail_lab::Node;
use polyrail_store::{Mount, Put, PutOptions, Source, Store, Stored};

/// As long as a SHA-256 in hexadecimal, which is what caches use.
pub const KEY_BYTES: usize = 64;
pub const VALUE_BYTES: usize = 64;
const BATCH: usize = 4096;

pub type Holder = Node<Option<(Vec<Mount>, Store)>>;

pub fn connect(master: &str) -> Store {
    let builder = Store::builder(master).listen("127.0.0.1").settings(Settings::default());
    builder.master_wait(Duration::from_secs(25)).connect().unwrap()
}

/// Four holders with two mounts each, which come to `bytes`.
pub fn holders(master: &str, bytes: usize) -> [Holder; 4] {
    [(); 4].map(|()| {
        let holder = Holder::local();
        holder.call((master.to_owned(), bytes / 8), |state, (master, len)| {
            let store = connect(&master);
            *state = Some((vec![store.mount(len).unwrap(), store.mount(len).unwrap()], store));
        });
        holder
    })
}

pub fn key(number: usize) -> String {
    format!("{:016x}", (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)).repeat(KEY_BYTES / 16)
}

fn batches(numbers: Range<usize>) -> impl Iterator<Item = Vec<String>> {
    numbers.clone().step_by(BATCH).map(move |first| (first..numbers.end.min(first + BATCH)).map(key).collect())
}

/// Each value is its own key.
pub fn fill(store: &Store, numbers: Range<usize>) {
    for keys in batches(numbers) {
        let puts: Vec<_> = keys.iter().map(|key| Put::new(key, [Source::Bytes(key.as_bytes())])).collect();
        let stored = store.put_many(&puts, &PutOptions::default());
        assert!(stored.into_iter().all(|stored| stored.unwrap() == Stored::Written));
    }
}

pub fn count_readable(store: &Store, numbers: Range<usize>) -> usize {
    let count = |keys: Vec<String>| {
        let values = store.get_many(&keys).into_iter().zip(&keys);
        values.filter(|(value, key)| value.as_ref().is_ok_and(|value| value == key.as_bytes())).count()
    };
    batches(numbers).map(count).sum()
}
