//! The one parser for sizes that people type.

/// Reads a size such as `4096`, `512mb`, `1.5G` or `16 MiB`. Every unit is a power of 1024, in either case.
/// A fraction of a byte is rounded up.
pub fn parse(text: &str) -> Result<u64, String> {
    let refuse = |why: &str| format!("{text:?} is not a size: {why}");
    let trimmed = text.trim();
    let (number, unit) =
        trimmed.split_at(trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if trimmed.starts_with('-') {
        return Err(refuse("it is negative"));
    }
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return Err(refuse("write a number and a unit, such as 512M or 1.5 GiB"));
    }
    let unit = unit.trim_start().to_ascii_lowercase();
    let prefix = unit.strip_suffix("ib").filter(|prefix| !prefix.is_empty()).or(unit.strip_suffix(['b', 'i']));
    let power = ["", "k", "m", "g", "t", "p", "e"].iter().position(|known| *known == prefix.unwrap_or(&unit));
    let Some(power) = power.filter(|_| unit != "i") else {
        return Err(refuse("the units are B, K, M, G, T, P and E, and the decimal mark is a point"));
    };
    let fraction = fraction.trim_end_matches('0');
    if power == 0 && !fraction.is_empty() {
        return Err(refuse("a number of bytes must be whole"));
    }
    let scale = 1u128 << (10 * power);
    let digits = |text: &str| text.bytes().map(|digit| u128::from(digit - b'0')).collect::<Vec<_>>();
    let part = digits(fraction).iter().rev().fold(0, |below, digit| (digit * scale + below).div_ceil(10));
    let whole = digits(whole).iter().try_fold(0u128, |above, digit| above.checked_mul(10)?.checked_add(*digit));
    let bytes = whole.and_then(|whole| whole.checked_mul(scale)?.checked_add(part)?.try_into().ok());
    bytes.ok_or_else(|| refuse("it does not fit in 64 bits"))
}
