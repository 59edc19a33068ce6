//! Where the settings say that spending is kept.

use std::sync::Arc;

use tower_quota_core::{Clock, MemoryStore, Store};

#[cfg(any(feature = "file", feature = "redis"))]
use crate::config::Place;
use crate::config::{ConfigError, Settings};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Server,
    /// A tool that works on running servers' store: see [`Settings::visit`].
    Visitor,
}

/// What has to be opened while an error can still be returned: making a layer cannot fail.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Storage {
    role: Role,
    #[cfg(feature = "file")]
    file: Option<tower_quota_file::FileStore>,
}

impl Storage {
    pub(super) fn open(settings: &Settings, role: Role) -> Result<Self, ConfigError> {
        settings.check_file_feature()?;
        #[cfg(feature = "redis")]
        if let Some(Err(error)) = settings.redis.as_ref().map(|redis| redis.check_files()) {
            return Err(Place::top("store").setting("redis").setting("tls").error(error));
        }
        Ok(Self {
            role,
            #[cfg(feature = "file")]
            file: settings
                .file
                .path()
                .map(|path| match role {
                    Role::Server => tower_quota_file::FileStore::open(path),
                    Role::Visitor => tower_quota_file::FileStore::visit(path),
                })
                .transpose()
                .map_err(|error| Place::top("store").setting("file").error(error))?,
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
            // No request is waiting for a visitor, and it may be far from Redis.
            let redis = match self.role {
                Role::Server => redis,
                Role::Visitor => {
                    redis.clone().with_timeout(std::time::Duration::from_secs(5)).unwrap_or(redis)
                }
            };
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
