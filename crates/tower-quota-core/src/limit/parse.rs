//! Limits, counts and durations as people type them.

use std::str::FromStr;
use std::time::Duration;

use super::{DAY, LONGEST, Limit, LimitError, MAX_COUNT, Period};

impl FromStr for Limit {
    type Err = LimitError;

    fn from_str(text: &str) -> Result<Self, LimitError> {
        let (typed, text) = (text, text.to_ascii_lowercase());
        let Some((count, period)) = text.split_once('/').or_else(|| text.split_once("per")) else {
            let count = parse_count(typed).map_err(|error| match error {
                LimitError::Count => LimitError::Syntax,
                other => other,
            });
            return Self::at_once(count?);
        };
        refuse_capital_m(&typed[typed.len() - period.len()..])?;
        let count = count.trim();
        if count == "unlimited" {
            return format!("1/{period}").parse().map(Self::unlimited);
        }
        let count = ["requests", "request", "reqs", "req", "r"]
            .iter()
            .find_map(|noun| count.strip_suffix(noun))
            .unwrap_or(count);
        let period = period.trim();
        // Before a period, an "m" cannot be minutes.
        let whole = parse_count(&count.to_ascii_uppercase());
        let (number, unit) = split_number(period);
        if let Some(period) = named_period(number, unit) {
            return Self::new(whole?, period?);
        }
        let period = if number.is_empty() { unit_length(unit) } else { parse_duration(period) };
        match whole {
            Ok(count) => Self::per(count, period?),
            Err(error) => {
                Err(same_rate(count.trim(), period.ok()).map_or(error, LimitError::Fraction))
            }
        }
    }
}

/// `None` unless `unit` is one that has no fixed length.
fn named_period(number: &str, unit: &str) -> Option<Result<Period, LimitError>> {
    let period = match unit {
        "mo" | "mon" | "month" | "months" => Period::Month,
        "qtr" | "quarter" | "quarters" => Period::Quarter,
        "y" | "yr" | "yrs" | "year" | "years" => Period::Year,
        "lifetime" => Period::Lifetime,
        _ => return None,
    };
    Some(match (number, period) {
        ("" | "1", _) => Ok(period),
        ("3", Period::Month) => Ok(Period::Quarter),
        ("12", Period::Month) => Ok(Period::Year),
        _ => Err(LimitError::TooLong),
    })
}

/// The limit with a whole count that has the rate of a decimal `count`.
fn same_rate(count: &str, period: Option<Duration>) -> Option<Limit> {
    let (whole, decimals) =
        count.split_once('.').filter(|_| !count.ends_with(char::is_alphabetic))?;
    // "2.500" is two and a half to some, and 2,500 to others.
    if decimals.len() == 3 && !matches!(whole, "" | "0") {
        return None;
    }
    let scale = 10u32.checked_pow(decimals.len().try_into().ok()?)?;
    let scaled = parse_count(&format!("{whole}{decimals}")).ok()?;
    let (mut common, mut rest) = (scaled, u64::from(scale));
    while rest > 0 {
        (common, rest) = (rest, common % rest);
    }
    Limit::per(scaled / common, period?.checked_mul(scale / common as u32)?).ok()
}

/// Reads a whole number up to [`MAX_COUNT`], such as `1000`, `1_000`, `1,000`, `1000.0`, `200k` or `1.5M`.
pub fn parse_count(text: &str) -> Result<u64, LimitError> {
    let text = text.trim();
    let scales = [('k', 3), ('K', 3), ('M', 6), ('B', 9), ('G', 9)];
    if let Some((number, zeros)) =
        scales.iter().find_map(|&(letter, zeros)| Some((text.strip_suffix(letter)?, zeros)))
    {
        let (whole, decimals) =
            number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
        // As in a plain count, three digits after a point may be thousands.
        let is_plain = !whole.is_empty()
            && decimals.len() < 3
            && whole.bytes().chain(decimals.bytes()).all(|byte| byte.is_ascii_digit());
        return if is_plain {
            parse_count(&format!("{whole}{decimals:0<zeros$}"))
        } else {
            Err(LimitError::Count)
        };
    }
    // Programs write 10 as "10.0". Not ".000", which may set off thousands.
    let text = text.strip_suffix(".0").or_else(|| text.strip_suffix(".00")).unwrap_or(text);
    // "1,5" may be a decimal fraction, so a comma or a space has to set off three digits.
    let mut groups = text.split(|c: char| c == ',' || c.is_whitespace());
    let first = groups.next().unwrap_or_default();
    let grouped = first.len() < text.len();
    let digits: String = first.chars().filter(|&c| c != '_').collect();
    if digits.is_empty() || grouped && (first.len() > 3 || first.starts_with('0')) {
        return Err(LimitError::Count);
    }
    let digits = groups.try_fold(digits, |all, group| (group.len() == 3).then(|| all + group));
    let digits = digits.filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()));
    let count = digits.ok_or(LimitError::Count)?.parse().ok();
    count.filter(|&count| count <= MAX_COUNT).ok_or(LimitError::TooLarge)
}

/// Reads a span of up to 366 days, such as `250ms`, `1.5s`, `15 minutes` or `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration, LimitError> {
    refuse_capital_m(text)?;
    let text = text.to_ascii_lowercase();
    let mut rest = text.trim();
    let mut total = Duration::ZERO;
    loop {
        let (number, tail) = split_number(rest);
        let (unit, tail) =
            tail.split_at(tail.find(|c: char| !c.is_alphabetic()).unwrap_or(tail.len()));
        let number: f64 = number.parse().map_err(|_| LimitError::Unit)?;
        // Exact: the longest span is far below 2^53 microseconds.
        let micros = (number * unit_length(unit)?.as_micros() as f64).round();
        total += Duration::from_micros(micros as u64);
        if total > LONGEST {
            return Err(LimitError::TooLong);
        }
        rest = tail.trim_start();
        if rest.is_empty() {
            return Ok(total);
        }
    }
}

/// Beside another unit, as in `1H30M`, it is clearly minutes.
fn refuse_capital_m(span: &str) -> Result<(), LimitError> {
    if split_number(span.trim()).1 == "M" { Err(LimitError::MinutesOrMonths) } else { Ok(()) }
}

fn split_number(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..end], text[end..].trim_start())
}

fn unit_length(unit: &str) -> Result<Duration, LimitError> {
    Ok(Duration::from_secs(match unit {
        "ms" | "msec" | "millisecond" | "milliseconds" => return Ok(Duration::from_millis(1)),
        "s" | "sec" | "secs" | "second" | "seconds" => 1,
        "m" | "min" | "mins" | "minute" | "minutes" => 60,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600,
        "d" | "day" | "days" => DAY.into(),
        "w" | "wk" | "week" | "weeks" => (7 * DAY).into(),
        _ => return Err(LimitError::Unit),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_read_as_people_type_them() {
        for (typed, meant) in [
            ("120/min", "120/min"),
            ("120 per minute", "120/min"),
            ("120/m", "120/min"),
            ("120r/m", "120/min"),
            (" 120 / 60s ", "120/min"),
            ("120 Requests Per Minute", "120/min"),
            ("1_000/Hour", "1000/hour"),
            ("1,000/hour", "1000/hour"),
            ("1\u{a0}000\u{a0}/\u{a0}hour", "1000/hour"),
            ("5 per 15 minutes", "5/15min"),
            ("5/1h30m", "5/90min"),
            ("5/1H30M", "5/90min"),
            ("5/1.5h", "5/90min"),
            ("120/MIN", "120/min"),
            ("7/week", "7/7day"),
            ("50000/Month", "50000/month"),
            ("3/1 month", "3/month"),
            ("9 per Quarter", "9/quarter"),
            ("9/3 months", "9/quarter"),
            ("1M/yr", "1000000/year"),
            ("9/12mo", "9/year"),
            ("100/lifetime", "100/lifetime"),
            ("unlimited/year", "unlimited/year"),
            ("1,000,000,000,000/366d", "1000000000000/366day"),
            ("10", "10"),
            ("5M/month", "5000000/month"),
            ("200k/day", "200000/day"),
            ("1.5m requests per month", "1500000/month"),
            ("2 K/h", "2000/hour"),
        ] {
            assert_eq!(typed.parse::<Limit>().unwrap().to_string(), meant, "{typed}");
        }
    }

    #[test]
    fn doubtful_limits_are_refused_with_their_cause() {
        use LimitError::*;
        for (typed, cause) in [
            ("0/min", Zero),
            ("1.000/hour", Count),
            ("1,5/s", Count),
            ("0,500/s", Count),
            ("1000,000/s", Count),
            ("-5/s", Count),
            ("+5/s", Count),
            ("1.500k/day", Count),
            ("1,5M/day", Count),
            ("k/day", Count),
            ("5000B/day", TooLarge),
            ("5m", Syntax),
            ("/s", Count),
            ("1000000000001/s", TooLarge),
            ("99999999999999999999999/s", TooLarge),
            ("5/500ms", Period),
            ("5/0s", Period),
            ("5/367d", TooLong),
            ("5/2months", TooLong),
            ("5/2 years", TooLong),
            ("0/lifetime", Zero),
            ("5/99999999999999999999999999s", TooLong),
            ("5000/M", MinutesOrMonths),
            ("5M PER 3 M ", MinutesOrMonths),
            ("unlimited/1M", MinutesOrMonths),
            ("5/60", Unit),
            ("5/", Unit),
            ("5/fortnight", Unit),
            ("5/min/ip", Unit),
            ("", Syntax),
            ("fast", Syntax),
        ] {
            assert_eq!(typed.parse::<Limit>(), Err(cause), "{typed}");
        }
    }

    #[test]
    fn a_duration_needs_a_unit() {
        assert_eq!(parse_duration("0.25 S"), Ok(Duration::from_millis(250)));
        assert_eq!(parse_duration("100ms"), Ok(Duration::from_millis(100)));
        assert_eq!(parse_duration("30"), Err(LimitError::Unit));
        assert_eq!(parse_duration("6M"), Err(LimitError::MinutesOrMonths));
        assert_eq!(parse_duration(""), Err(LimitError::Unit));
    }
}
