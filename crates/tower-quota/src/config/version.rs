//! A number that tells versions of the policies apart.

use super::settings::{Settings, StoreFile};

impl Settings {
    /// A hash of the settings, which the metric `tower_quota_policies_version` shows for those in force.
    ///
    /// Comments, layout and the place of the store make no difference to it. It can change with a release of
    /// this crate.
    pub fn version(&self) -> u32 {
        // Instances can reach one store in different ways, and a URL can hold a password.
        let settings = Self { file: StoreFile::Unset, redis: None, ..self.clone() };
        // `Debug` leaves out whose the overrides are.
        let callers: Vec<_> =
            self.policies.iter().map(|policy| policy.overrides.0.keys()).collect();
        // FNV-1a, which is the same in every process and with every compiler.
        let mix = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        format!("{settings:?}{callers:?}").bytes().fold(0x811c_9dc5, mix)
    }
}
