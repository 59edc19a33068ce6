//! The [`Store`](tower_quota_core::Store) for one machine: it decides in memory, and a thread saves
//! spending, blocks and usage to a SQLite file.
//!
//! A service gets it by turning on `tower-quota`'s `file` feature and adding `file = "quota.db"`
//! under `[store]` in its policy file.
//!
//! Requests do not wait for the disk. What has changed is saved four times a second, so a crash loses a second at
//! most. Time that passes while the server is down counts: buckets refill and windows end. While the disk is full
//! or failing, limits hold in memory, and saving resumes by itself.
//!
//! # The file
//!
//! - It has format 1 and mode 0600, and a new one gets its name only once it is whole. One that is damaged, empty
//!   or from a newer release fails to open, and is left untouched.
//! - It holds hashes of keys and the secret that they were made with, and no key's value but the parts that `label`
//!   names. Whoever can read it can find a short key, such as an IPv4 address, by trying them all.
//! - A key takes about 44 bytes. The file grows to about three times the size of its keys, is then rewritten in
//!   place, and does not shrink. The ledger's size follows callers and days, not requests.
//!
//! # Locks and the log
//!
//! One server uses a file at a time, and holds `FILE.lock` meanwhile. On Linux it also locks the file itself, under
//! any hard link or mount. A second server waits two seconds for the first to exit, and then fails.
//!
//! While a server runs there are also SQLite's `FILE-wal` and `FILE-shm`. Each save is moved from that log to the
//! file at once, or as soon as no reader is in the way. After a crash, keep them together until the next start.
//!
//! So in a container, mount the file's folder. With a mount of the file alone, those beside it stay in the
//! container: a crash can lose more than a second, and the `tower-quota` command has to run in that container.
//! NFS, SMB, EFS and a virtual machine's shared folders are not supported, since the log needs memory that all its
//! users share, and locks may not hold between hosts.
//!
//! # If it is deleted or replaced
//!
//! Before each write, the server checks that the path still leads to its file. It writes a deleted file again, and
//! loses nothing. It leaves a replacement for the next start to read, logs an error, and from then on saves to
//! `FILE.replaced-SECONDS`. If the replacement was copied over the file in place, the usage that it overwrote is lost.
//!
//! # Backups
//!
//! Make one with [`FileStore::back_up`] or `tower-quota backup`. It has the orders and the ledger too. To restore it,
//! stop the server, delete `FILE-wal` and `FILE-shm` if they are there, copy the backup over `FILE`, and start the server.
#![forbid(unsafe_code)]

mod backup;
mod batch;
mod clock;
mod counters;
mod database;
mod draft;
mod error;
mod ledger;
mod locks;
mod months;
mod open_file;
mod path;
mod records;
mod replacement;
mod saver;
mod store;
mod visit;

pub use error::FileError;
pub use store::FileStore;

/// Locks a mutex whose contents a panic cannot leave half-changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
