//! Connections to a master.

pub mod address;
pub mod context;
pub mod etcd;
pub mod event_log;
pub mod frame;
pub mod handshake;
pub mod link;
pub mod masters;
