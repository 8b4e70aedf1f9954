//! One scrape's samples, in the OpenMetrics text format.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::base::clock::nanos;
use crate::base::text::plain;

/// The upper bounds of a histogram's buckets, but for the last one's.
const MICROSECONDS: [u64; 13] =
    [10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000];

/// The library's own takes a lock for each observation.
#[derive(Default)]
pub(crate) struct Histogram {
    nanoseconds: AtomicU64,
    buckets: [AtomicU64; MICROSECONDS.len() + 1],
}

impl Histogram {
    pub fn observe(&self, time: Duration) {
        let time = nanos(time);
        self.buckets[MICROSECONDS.partition_point(|bound| bound * 1000 < time)].fetch_add(1, Relaxed);
        self.nanoseconds.fetch_add(time, Relaxed);
    }
}

type Labels<'a> = &'a [(&'static str, &'a str)];

/// Metrics by name, without `polyrail_` and `_total`. Samples with the same name and labels are added up.
#[derive(Debug, Default)]
pub struct Page(BTreeMap<&'static str, Family>);

#[derive(Debug)]
struct Family {
    help: &'static str,
    kind: MetricType,
    /// One number each, or a histogram's nanoseconds and then its buckets.
    samples: BTreeMap<Vec<(&'static str, String)>, Vec<u64>>,
}

impl Page {
    pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

    /// Adds a number that only rises.
    pub fn counter(&mut self, name: &'static str, help: &'static str, labels: Labels, value: u64) {
        self.add(name, help, MetricType::Counter, labels, &[value]);
    }

    /// Adds a number that rises and falls.
    pub fn gauge(&mut self, name: &'static str, help: &'static str, labels: Labels, value: u64) {
        self.add(name, help, MetricType::Gauge, labels, &[value]);
    }

    /// One that has seen nothing is left out.
    pub(crate) fn histogram(&mut self, name: &'static str, help: &'static str, labels: Labels, times: &Histogram) {
        let numbers: Vec<_> =
            [&times.nanoseconds].into_iter().chain(&times.buckets).map(|it| it.load(Relaxed)).collect();
        if numbers[1..].iter().any(|count| *count > 0) {
            self.add(name, help, MetricType::Histogram, labels, &numbers);
        }
    }

    fn add(&mut self, name: &'static str, help: &'static str, kind: MetricType, labels: Labels, numbers: &[u64]) {
        let family = self.0.entry(name).or_insert(Family { help, kind, samples: BTreeMap::new() });
        let labels = labels.iter().map(|(label, value)| (*label, plain(value).into_owned())).collect();
        let sums = family.samples.entry(labels).or_insert_with(|| vec![0; numbers.len()]);
        sums.iter_mut().zip(numbers).for_each(|(sum, number)| *sum = sum.wrapping_add(*number));
    }

    pub(super) fn encode(self) -> String {
        let (mut registry, mut encoded) = (Registry::with_prefix("polyrail"), String::new());
        registry.register_collector(Box::new(self));
        // Writing to a string cannot fail.
        _ = text::encode(&mut encoded, &registry);
        encoded
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, Family { help, kind, samples }) in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, numbers) in samples {
                match labels.is_empty() {
                    true => encode_sample(&mut family, *kind, numbers)?,
                    false => encode_sample(&mut family.encode_family(labels)?, *kind, numbers)?,
                }
            }
        }
        Ok(())
    }
}

fn encode_sample(encoder: &mut MetricEncoder, kind: MetricType, numbers: &[u64]) -> fmt::Result {
    match kind {
        MetricType::Counter => encoder.encode_counter::<NoLabelSet, _, u64>(&numbers[0], None),
        MetricType::Histogram => {
            let bounds = MICROSECONDS.iter().map(|bound| *bound as f64 / 1e6).chain([f64::INFINITY]);
            let buckets: Vec<_> = bounds.zip(numbers[1..].iter().copied()).collect();
            encoder.encode_histogram::<NoLabelSet>(numbers[0] as f64 / 1e9, numbers[1..].iter().sum(), &buckets, None)
        }
        _ => encoder.encode_gauge(&i64::try_from(numbers[0]).unwrap_or(i64::MAX)),
    }
}
