//! Where the settings say that spending is kept.

use std::sync::Arc;

use tower_quota_core::{Clock, MemoryStore, Store};

use crate::config::{ConfigError, Place, Settings};

/// What has to be opened while an error can still be returned: making a layer cannot fail.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Storage {
    #[cfg(feature = "file")]
    file: Option<tower_quota_file::FileStore>,
}

impl Storage {
    pub(super) fn open(settings: &Settings) -> Result<Self, ConfigError> {
        let store = Place::top("store");
        #[cfg(feature = "redis")]
        if let Some(Err(error)) = settings.redis.as_ref().map(|redis| redis.check_files()) {
            return Err(store.setting("redis").setting("tls").error(error));
        }
        let (path, place) = (settings.file.path(), store.setting("file"));
        place.require(
            path.is_none() || cfg!(feature = "file"),
            "this needs the `file` feature of tower-quota",
        )?;
        Ok(Self {
            #[cfg(feature = "file")]
            file: path
                .map(tower_quota_file::FileStore::open)
                .transpose()
                .map_err(|error| place.error(error))?,
        })
    }

    /// The store for what stays in this process.
    fn local(&self, clock: &Arc<dyn Clock>) -> Arc<dyn Store> {
        #[cfg(feature = "file")]
        if let Some(file) = self.file.clone() {
            return Arc::new(file.with_clock(Arc::clone(clock)));
        }
        Arc::new(MemoryStore::with_clock(Arc::clone(clock)))
    }

    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub(crate) fn store(&self, settings: &Settings, clock: &Arc<dyn Clock>) -> Arc<dyn Store> {
        #[cfg(feature = "redis")]
        if let Some(redis) = settings.redis.clone() {
            let redis = tower_quota_redis::RedisStore::with_local_clock(redis, Arc::clone(clock));
            return Arc::new(tower_quota_core::Tiered::new(
                Arc::new(redis),
                self.local(clock),
                Arc::clone(clock),
            ));
        }
        self.local(clock)
    }
}
