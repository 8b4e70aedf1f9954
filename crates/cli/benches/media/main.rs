//! Files and GPU memory against their floors in the same run, for docs/performance.md.
//!
//! `cargo bench --bench media` measures files in `TMPDIR`. With `-- gpu [HOST]` it measures staged GPU transfers
//! instead: over loopback TCP, or to a machine that runs `polyrail bench --listen`.

mod files;
mod gpu;

/// The median of each figure over the rounds. One round takes all of its figures in turn, so drift hits them alike.
fn medians<const N: usize>(rounds: usize, mut round: impl FnMut() -> [f64; N]) -> [f64; N] {
    let taken: Vec<_> = (0..rounds).map(|_| round()).collect();
    std::array::from_fn(|index| {
        let mut figures: Vec<_> = taken.iter().map(|round| round[index]).collect();
        figures.sort_by(f64::total_cmp);
        figures[rounds / 2]
    })
}

/// GB/s.
fn rate(bytes: usize, work: impl FnOnce()) -> f64 {
    let started = std::time::Instant::now();
    work();
    bytes as f64 / started.elapsed().as_secs_f64() / 1e9
}

fn share(figure: f64, of: f64) -> String {
    format!("{figure:.2} ({:.0}%)", 100.0 * figure / of)
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match arguments.split_first() {
        None => files::run(),
        Some((part, host)) if part == "gpu" => gpu::run(host.first()),
        Some(_) => panic!("the arguments are none, or `gpu [HOST]`"),
    }
}
