//! Every decoder reads what its encoder wrote, keeps to its limits, and survives any other bytes.

mod checks;
mod frames;
mod handshake;
mod messages;
mod noise;
#[path = "../common/seeded.rs"]
mod seeded;
mod sizes;
