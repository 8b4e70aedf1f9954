//! The metrics, health and log of masters, holders and clients.

use polyrail::Settings;
use polyrail::internal::Endpoint;
use polyrail_lab::{HOSTILE, Log, Metrics, alone, assert_plain, eventually, http_get};
use polyrail_store::{ErrorKind, Master, Mount, Store};

use crate::rig::*;
use crate::servers::{Etcd, Recipe};

const ANY_PORT: &str = "127.0.0.1:0";

fn watched_holder(master: &str, name: &str, sizes: &[usize]) -> (Store, Vec<Mount>) {
    let mut settings = Settings::default();
    settings.metrics = Some(ANY_PORT.into());
    let store = builder(master).name(name).settings(settings).connect().unwrap();
    let mounts = sizes.iter().map(|size| store.mount(*size).unwrap()).collect();
    (store, mounts)
}

#[test]
fn hits_evictions_and_fill_are_counted_for_each_mount() {
    alone(|| {
        let (endpoint, pool) = (Endpoint::open(ANY_PORT).unwrap(), Pool::with(|it| it.metrics = Some(ANY_PORT.into())));
        let (store, mut mounts) = watched_holder(&pool.address, "h", &[MIB]);
        let sums = |names: &[&str], labels| {
            let metrics = Metrics::at(endpoint.address());
            names.iter().map(|name| metrics.sum(name, labels)).collect::<Vec<_>>()
        };
        let of_mount = ["mount_hits_total", "mount_evictions_total", "mount_used_bytes", "holder_used_bytes"];
        let objects = Objects::new("o", 6, 256 * KIB);
        objects.keys.iter().for_each(|key| _ = store.put(key, &objects.value(key)).unwrap());
        assert_eq!(objects.missing(&store).len(), 2);
        mounts.push(store.mount(MIB).unwrap());
        Objects::new("p", 1, 4 * KIB).put(&store).assert_present(&store);
        assert_eq!(sums(&of_mount, "holder=h mount=1"), [4, 2, 1 << 20, 1 << 20]);
        assert_eq!(sums(&of_mount, "holder=h mount=2"), [1, 0, 4096, 4096]);
        let of_pool = ["store_hits_total", "store_misses_total", "store_puts_total", "store_objects", "master_leads"];
        assert_eq!(sums(&of_pool, ""), [5, 2, 7, 5, 1]);

        store.remove_many(&objects.keys);
        assert_eq!(sums(&of_mount[1..], "mount=1"), [2, 0, 0]);
        assert_eq!(http_get(endpoint.address(), "/get_all_segments"), (200, "h\n".into()));
        let (status, health) = http_get(endpoint.address(), "/health");
        assert!(
            status == 200 && health.contains("the master leads\n") && health.contains("is in the pool"),
            "{health}"
        );
        drop((mounts, store));
        eventually("the holder is forgotten", || !Metrics::at(endpoint.address()).0.contains("holder="));
    });
}

#[test]
fn a_lost_master_is_one_line_for_the_holder_and_one_for_all_calls_and_so_is_its_return() {
    alone(|| {
        let (log, folder) = (Log::capture(), tempfile::tempdir().unwrap());
        let recipe = Recipe::with_file(&folder);
        let master = recipe.start();
        let (store, _mounts) = watched_holder(&recipe.address, "h", &[MIB]);
        let (port, objects) = (Endpoint::of(store.engine()).unwrap().address(), Objects::new("o", 4, KIB).put(&store));
        let in_parallel = |meanwhile: &mut dyn FnMut()| {
            std::thread::scope(|scope| {
                (0..4).for_each(|_| _ = scope.spawn(|| (0..50).for_each(|_| objects.assert_present(&store))));
                meanwhile();
            })
        };
        in_parallel(&mut || {});
        log.assert_has(0, "WARN");

        drop(master);
        let mut successor = None;
        in_parallel(&mut || {
            eventually("the holder is unwell", || http_get(port, "/health").1.contains("no master answers"));
            assert_eq!((http_get(port, "/health").0, Metrics::at(port).sum("holder_in_pool", "")), (503, 0));
            log.assert_has(1, "calls wait for a master, since");
            successor = Some(recipe.start());
        });
        for words in ["calls wait for a master", "a master answers again", "keeps what it has", "is in the pool again"]
        {
            log.assert_has(1, words);
        }
        log.assert_has(4, "WARN");
        assert_eq!(http_get(port, "/health").0, 200);
    });
}

#[test]
fn an_outage_of_etcd_is_one_line_for_each_step_down_and_back() {
    alone(|| {
        let Some(mut etcd) = Etcd::start() else { return };
        let (log, master) = (Log::capture(), Master::start(Recipe::with_etcd(&etcd.endpoint).options()).unwrap());
        eventually("it is elected", || master.is_leader());
        etcd.process = None;
        log.assert_has(1, "WARN no longer leading");
        log.assert_has(1, "WARN cannot renew the lead");
        log.assert_has(3, "WARN");
        etcd.restart();
        eventually("it is elected again", || master.is_leader());
        log.assert_has(1, "WARN etcd answers again");
        log.assert_has(4, "WARN");
    });
}

#[test]
fn a_client_logs_one_line_when_it_turns_from_a_holder_and_one_when_it_turns_back() {
    alone(|| {
        let (log, pool) = (Log::capture(), Pool::with(|it| it.holder_timeout = 20 * HOLDER_TIMEOUT));
        let (holder, client) = (Remote::start(&pool.address, "h", &[MIB]), builder(&pool.address).settings(over_tcp()));
        let client = client.connect().unwrap();
        let objects = Objects::new("o", 4, KIB).put(&client);
        holder.pause();
        std::thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(|| objects.assert_present(&client)));
            log.assert_has(1, r#"other holders are preferred to "h": it does not answer in time"#);
            holder.resume();
        });
        log.assert_has(1, "other holders are preferred");
        log.assert_has(1, r#"holder "h" is used again"#);
    });
}

#[test]
fn keys_and_holders_names_stay_plain_text() {
    alone(|| {
        let (log, endpoint) = (Log::capture(), Endpoint::open(ANY_PORT).unwrap());
        let pool = Pool::with(|it| it.metrics = Some(ANY_PORT.into()));
        let (store, _mounts) = watched_holder(&pool.address, HOSTILE, &[MIB]);
        let missing = assert_fails(store.get(HOSTILE), ErrorKind::NotFound, "[2J").to_string();
        let too_large = store.put(HOSTILE, &vec![0; 2 * MIB]).unwrap_err().to_string();
        let pages = ["/metrics", "/health", "/get_all_segments"].map(|path| http_get(endpoint.address(), path).1);
        for text in pages.into_iter().chain([missing, too_large, log.lines("").join("\n")]) {
            assert!(text.contains("[2J"), "{text}");
            assert_plain(&text);
        }
    });
}
