//! Where the settings say that spending is kept.

use std::sync::Arc;

use tower_quota_core::{Clock, MemoryStore, Store};

use crate::config::{ConfigError, Place, Settings};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Server,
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
            role,
            #[cfg(feature = "file")]
            file: path
                .map(|path| match role {
                    Role::Server => tower_quota_file::FileStore::open(path),
                    Role::Visitor => tower_quota_file::FileStore::visit(path),
                })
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
            let patient = redis.clone().with_timeout(std::time::Duration::from_secs(5));
            let redis = patient.ok().filter(|_| self.role == Role::Visitor).unwrap_or(redis);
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
