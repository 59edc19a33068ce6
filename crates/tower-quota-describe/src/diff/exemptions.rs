//! Which requests are no longer exempt, and which become so.

use std::collections::HashSet;

use tower_quota::internal::FileAspect;
use tower_quota::{Exemption, Settings};

use super::Changes;
use crate::reach::{exempt_path_covers, exemption_covers_but_for_paths, exemptions_may_overlap};
use crate::text::printable;
use crate::words;

pub(super) fn compare(changes: &mut Changes, old: &Settings, new: &Settings) {
    for (from, to, is_tighter, verb) in
        [(old, new, true, "are no longer"), (new, old, false, "become")]
    {
        // Most of a long list is unchanged, and needs no comparison with each entry of the other.
        let unchanged: HashSet<_> = to.exemptions.iter().collect();
        let changed = from.exemptions.iter().filter(|exemption| !unchanged.contains(exemption));
        for exemption in changed.filter_map(|exemption| uncovered(exemption, &to.exemptions)) {
            let is_partly_kept =
                to.exemptions.iter().any(|other| exemptions_may_overlap(&exemption, other));
            let except = if is_partly_kept { ", except those that both files exempt" } else { "" };
            let some = if exemption.ips.is_empty() { "" } else { " from some addresses" };
            let requests = words::requests(&exemption.methods, &exemption.paths, printable);
            let when = words::provided(&exemption.when, printable);
            changes.add(
                FileAspect::Exemptions.breaks(old, new, is_tighter),
                &format!("{requests}{some}{when} {verb} exempt{except}"),
            );
        }
    }
}

/// `exemption` with only the paths that none of `others` covers, or `None` if they cover all of it.
fn uncovered(exemption: &Exemption, others: &[Exemption]) -> Option<Exemption> {
    let mut covered = HashSet::new();
    for other in others.iter().filter(|other| exemption_covers_but_for_paths(other, exemption)) {
        if other.paths.is_empty() {
            return None;
        }
        covered.extend(&other.paths);
    }
    let mut rest = exemption.clone();
    rest.paths.retain(|path| {
        !covered.contains(path) && !covered.iter().any(|wide| exempt_path_covers(wide, path))
    });
    (exemption.paths.is_empty() || !rest.paths.is_empty()).then_some(rest)
}

#[cfg(test)]
mod tests {
    use tower_quota::Format;

    use super::*;
    use crate::changes;

    fn file(exempt: &str) -> Settings {
        let text =
            format!(r#"{{"policy": [{{"name": "p", "limit": "1/s"}}], "exempt": [{exempt}]}}"#);
        Settings::check_text(&text, Format::Json, |_| None).unwrap()
    }

    /// Comparing each with each would take minutes.
    #[test]
    fn one_change_is_found_among_tens_of_thousands_of_exemptions_or_paths() {
        for (start, separator, end) in
            [(r#"{"paths": ["#, ", ", "]}"), (r#"{"paths": "#, r#"}, {"paths": "#, "}")]
        {
            let [old, new] = [0, 1].map(|first| {
                let paths: Vec<_> =
                    (first..30_000).map(|number| format!("\"/{number}\"")).collect();
                file(&format!("{start}{}{end}", paths.join(separator)))
            });
            let texts: Vec<_> = changes(&old, &new).into_iter().map(|one| one.text).collect();
            assert_eq!(texts, ["all requests to /0 are no longer exempt"]);
        }
    }

    #[test]
    fn a_narrowed_exemption_names_only_what_it_loses() {
        let old = file(r#"{"paths": ["/a", "/b"]}"#);
        for (new, expected) in [
            (r#"{"paths": "/a"}"#, &["all requests to /b are no longer exempt"][..]),
            (r#"{"paths": "/a"}, {"paths": "/b"}"#, &[]),
            (
                r#"{"paths": "/{any}", "methods": "POST"}"#,
                &[
                    "all requests to /a or /b are no longer exempt, except those that both files exempt",
                    "POST requests to /{any} become exempt, except those that both files exempt",
                ],
            ),
            (
                r#"{"paths": "/a"}, {"paths": "/b", "methods": "POST"}"#,
                &["all requests to /b are no longer exempt, except those that both files exempt"],
            ),
        ] {
            let texts: Vec<_> = changes(&old, &file(new)).into_iter().map(|one| one.text).collect();
            assert_eq!(texts, expected);
        }
    }
}
