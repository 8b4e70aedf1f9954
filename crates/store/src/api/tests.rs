//! One pass through everything, in one process.

use crate::{ErrorKind, Master, MasterOptions, Put, PutOptions, Source, State, Store, Stored};

fn value(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((seed * 31 + at) % 251) as u8).collect()
}

#[test]
fn objects_outlive_their_master_a_mount_and_a_holder() {
    let folder = tempfile::tempdir().unwrap();
    let start = |listen: &str| {
        let state = State::File(folder.path().join("state.json"));
        Master::start(MasterOptions { state, ..MasterOptions::new(listen).unwrap() }).unwrap()
    };
    let master = start("127.0.0.1:0");
    let address = master.address().to_string();
    let [client, first, second, third] = [(); 4].map(|()| Store::connect(&address).unwrap());
    let (mut mounts, other) =
        (vec![first.mount(2 << 20).unwrap(), first.mount(2 << 20).unwrap()], second.mount(4 << 20));

    let values = [0, 1, 4096, 100_000, 3 << 20].map(|len| (format!("key {len}"), value(len, len)));
    let puts: Vec<_> =
        values.iter().map(|(key, value)| Put::new(key, value.chunks(2 << 20).map(Source::Bytes))).collect();
    let options = PutOptions { replicas: 2, ..PutOptions::default() };
    assert_eq!(client.put_many(&puts, &options), vec![Ok(Stored::Written); 5]);
    assert_eq!(client.put("key 1", b"late"), Ok(Stored::Exists));
    client.put("gone", b"old").unwrap();
    client.upsert("gone", b"new").unwrap();
    assert_eq!(client.get_range("gone", 1, 2).unwrap(), b"ew");
    client.remove("gone").unwrap();
    let check = || {
        values.iter().for_each(|(key, value)| assert!(client.get(key).unwrap() == *value, "{key}"));
        assert_eq!(client.get("gone").unwrap_err().kind(), ErrorKind::NotFound);
    };
    check();

    drop(master);
    let _master = start(&address);
    check();

    mounts.push(first.mount(4 << 20).unwrap());
    let outcome = crate::Mount::unmount_all(mounts.drain(..2).collect()).unwrap();
    assert!(outcome.moved >= 6 && outcome.lost == 0, "{outcome:?}");
    let _spare = third.mount(4 << 20).unwrap();
    drop((other.unwrap(), second));
    check();
    polyrail_lab::eventually("the replicas are rebuilt", || {
        client.list("").unwrap().iter().all(|listed| listed.replicas == 2)
    });
    first.close();
    check();
}
