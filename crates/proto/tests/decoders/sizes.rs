//! Sizes that people type.

use polyrail_proto::size::parse;
use proptest::prelude::*;

use crate::noise::noise;
use crate::{checks, seeded::seeded};

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_size_is_exact_or_refused(
        whole in prop_oneof![0..20u64, 0..20_000u64, any::<u64>()],
        thousandths in prop_oneof![Just(0), 0..1000u64],
        power in 1..7usize,
        ending in prop::sample::select(&["", "B", "b", "iB", "i"]),
        noise in noise(),
    ) {
        let text = format!("{whole}.{thousandths:03} {}{ending}", &"KmGtPe"[power - 1..power]);
        let scaled = (u128::from(whole) * 1000 + u128::from(thousandths)).checked_mul(1 << (10 * power));
        prop_assert_eq!(parse(&text).ok(), scaled.and_then(|scaled| u64::try_from(scaled.div_ceil(1000)).ok()));
        noise.assail(text.as_bytes(), checks::size);
    }
}

#[test]
fn usual_sizes_are_read() {
    let sizes =
        [("0", 0), ("4096", 4096), ("512mb", 512 << 20), ("1.5G", 3 << 29), (" 16 MiB ", 16 << 20), (".5k", 512)];
    for (text, bytes) in sizes.into_iter().chain([("7 B", 7), ("18446744073709551615", u64::MAX)]) {
        assert_eq!(parse(text), Ok(bytes));
    }
}

#[test]
fn a_refusal_quotes_the_text() {
    for text in ["", "-5", "-0", "18446744073709551616", "16E", "1.5", "1,5G", "1.2.3M", ".", "M", "5 ib", "1e3", "5MM"]
    {
        assert!(parse(text).is_err_and(|message| message.starts_with(&format!("{text:?}"))), "{text:?}");
    }
}
