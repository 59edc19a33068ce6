/// A number that nobody can guess, for a secret or for an id that no other process has.
///
/// # Panics
/// If the system has no source of randomness, as a `HashMap` does.
pub fn random() -> u64 {
    getrandom::u64().expect("the system gives random numbers")
}
