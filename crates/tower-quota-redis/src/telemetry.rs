//! The store's metrics, which cost nothing without the `metrics` feature.

#[cfg(not(feature = "metrics"))]
pub(crate) use self::disabled::Instruments;
#[cfg(feature = "metrics")]
pub(crate) use self::enabled::Instruments;

#[cfg(feature = "metrics")]
mod enabled {
    use std::sync::OnceLock;
    use std::time::Instant;

    use metrics::Histogram;
    use tower_quota_core::internal::telemetry::{
        REDIS_BACKLOG, REDIS_CALL_SECONDS, REDIS_FALLBACKS, REDIS_LOST, REDIS_UP,
    };

    #[derive(Debug, Default)]
    pub(crate) struct Instruments {
        /// Kept from the first call, since apps often install their recorder after making the layer.
        call_time: OnceLock<Histogram>,
    }

    pub(crate) struct Timer<'a>(&'a Histogram, Instant);

    impl Instruments {
        pub(crate) fn declare<const N: usize>(&self, causes_of_loss: [&str; N]) {
            drop((REDIS_UP.declare(&[]), REDIS_BACKLOG.declare(&[])));
            drop((REDIS_CALL_SECONDS.declare(&[]), REDIS_FALLBACKS.declare(&[])));
            for cause in causes_of_loss {
                drop(REDIS_LOST.declare(&[("cause", cause)]));
            }
        }

        pub(crate) fn lost(&self, cause: &str, count: usize) {
            REDIS_LOST.series(&[("cause", cause)]).increment(count as u64);
        }

        pub(crate) fn set_up(&self, is_up: bool) {
            REDIS_UP.series(&[]).set(u8::from(is_up));
        }

        pub(crate) fn set_backlog(&self, records: usize) {
            REDIS_BACKLOG.series(&[]).set(records as f64);
        }

        pub(crate) fn time_call(&self) -> Timer<'_> {
            Timer(self.call_time.get_or_init(|| REDIS_CALL_SECONDS.declare(&[])), Instant::now())
        }
    }

    impl Timer<'_> {
        pub(crate) fn record(self) {
            self.0.record(self.1.elapsed());
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod disabled {
    #[derive(Debug, Default)]
    pub(crate) struct Instruments {}

    pub(crate) struct Timer;

    impl Instruments {
        pub(crate) fn declare<const N: usize>(&self, _causes_of_loss: [&str; N]) {}

        pub(crate) fn lost(&self, _cause: &str, _count: usize) {}

        pub(crate) fn set_up(&self, _is_up: bool) {}

        pub(crate) fn set_backlog(&self, _records: usize) {}

        pub(crate) fn time_call(&self) -> Timer {
            Timer
        }
    }

    impl Timer {
        pub(crate) fn record(self) {}
    }
}
