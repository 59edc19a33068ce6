//! What Prometheus would read from a recorder.

use std::collections::{BTreeMap, BTreeSet};

use metrics_exporter_prometheus::PrometheusRecorder;

pub struct Scrape {
    pub page: String,
    /// By the series as it is written, with its labels.
    pub values: BTreeMap<String, f64>,
}

impl Scrape {
    /// It checks that each metric has a description.
    pub fn of(recorder: &PrometheusRecorder) -> Self {
        let page = recorder.handle().render();
        let lines = page.lines().filter(|line| !line.starts_with('#'));
        let samples = lines.filter_map(|line| line.rsplit_once(' '));
        let values =
            samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect();
        let scrape = Self { page, values };
        for metric in scrape.metrics() {
            assert!(
                scrape.page.contains(&format!("# HELP {metric} ")),
                "{metric} has no description"
            );
        }
        scrape
    }

    pub fn metrics(&self) -> BTreeSet<&str> {
        self.page
            .lines()
            .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
            .collect()
    }

    pub fn series(&self) -> BTreeSet<&str> {
        self.values.keys().map(String::as_str).collect()
    }

    /// The values of the label `policy`.
    pub fn policies(&self) -> BTreeSet<&str> {
        self.values
            .keys()
            .filter_map(|series| series.split_once("policy=\"")?.1.split('"').next())
            .collect()
    }

    /// `series` is written without `tower_quota_`.
    #[track_caller]
    pub fn value(&self, series: &str) -> f64 {
        match self.values.get(&format!("tower_quota_{series}")) {
            Some(value) => *value,
            None => panic!("{series} is not in\n{}", self.page),
        }
    }
}
