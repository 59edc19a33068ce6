//! The response headers, as the clients' page and OpenAPI explain them.

use tower_quota::Dialect;

/// Each header of a dialect, and what it says.
pub(crate) fn meanings(dialect: Dialect) -> Vec<(&'static str, &'static str)> {
    const POLICY: (&str, &str) = (
        "RateLimit-Policy",
        "each limit that applied, with your quota `q` for each `w` seconds, and its unit `qu` unless that is requests.",
    );
    const LIMIT: &str = "your quota under the tightest limit.";
    const REMAINING: &str = "how much of that quota you can spend now.";
    match dialect {
        Dialect::Draft11 => vec![
            POLICY,
            (
                "RateLimit",
                "where you stand, tightest limit first. Spend at most `r` in the next `t` seconds; if `r` is too little for a request, wait `t` seconds.",
            ),
        ],
        Dialect::Draft12 => vec![
            POLICY,
            (
                "RateLimit",
                "where you stand, tightest limit first. Spend at most `a` in the next `w` seconds; if `a` is too little for a request, wait `w` seconds. `c` is this request's cost, unless it is 1.",
            ),
        ],
        Dialect::Draft6 => vec![
            ("RateLimit-Limit", LIMIT),
            ("RateLimit-Remaining", REMAINING),
            ("RateLimit-Reset", "the seconds that this has to last, or until there is more."),
            ("RateLimit-Policy", "that quota, and its period `w` in seconds."),
        ],
        _ => vec![
            ("X-RateLimit-Limit", LIMIT),
            ("X-RateLimit-Remaining", REMAINING),
            (
                "X-RateLimit-Reset",
                "the Unix time until which this has to last, or at which there is more.",
            ),
        ],
    }
}
