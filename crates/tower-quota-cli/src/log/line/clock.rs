//! A time that Apache writes in a pattern of the user's, or in pieces.

use jiff::Timestamp;
use jiff::fmt::strtime::{self, BrokenDownTime};
use jiff::tz::{Offset, TimeZone};

use super::kind::Kind;
use super::names::{Fields, Name, Names};
use super::template::{Outline, Placeholder};
use super::values;

/// The variables for the start of a request and for its end.
pub(super) const TIMES: [&str; 2] = ["start_time", "end_time"];

/// The words of `%{...}t` that are no pattern: each with its digits, and how many of those follow the second.
const NUMBERS: [(&str, usize, usize); 5] =
    [("sec", 10, 0), ("msec", 13, 3), ("usec", 16, 6), ("msec_frac", 3, 3), ("usec_frac", 6, 6)];

/// What these mean in the C locale, which Apache keeps.
const LOCAL: [(&str, &str); 4] =
    [("%c", "%a %b %e %T %Y"), ("%x", "%m/%d/%y"), ("%X", "%T"), ("%r", "%I:%M:%S %p")];

/// Goes between the pieces, and between their patterns.
const JOINT: &str = "|";

/// Makes one time of a line's pieces.
#[derive(Clone)]
pub(super) struct Clock {
    time: Name,
    piece: Name,
    fraction: Name,
    /// That of all the pieces. It is empty if only the fraction is apart.
    pattern: String,
}

/// The `%t` directives of a format, by the places of their variables in its outline.
#[derive(Default)]
pub(super) struct Times([Side; 2]);

#[derive(Default)]
struct Side {
    /// The finest of each, after how many digits of a second it has.
    whole: Option<(usize, usize)>,
    fraction: Option<(usize, usize)>,
    pieces: Vec<usize>,
}

impl Times {
    /// Adds the variables of `%{argument}t` to `outline`, as yet unnamed.
    pub(super) fn add(&mut self, argument: &str, outline: &mut Outline) -> Result<(), String> {
        let (side, form) = match argument.split_once(':').unwrap_or((argument, "")) {
            ("begin", form) => (&mut self.0[0], form),
            ("end", form) => (&mut self.0[1], form),
            _ => (&mut self.0[0], argument),
        };
        let of_kind = |kind| Placeholder { kind: Some(kind), ..Placeholder::default() };
        let place = outline.variables.len();
        if form.is_empty() {
            outline.end().push('[');
            outline.variables.push(Placeholder { end: "]".to_owned(), ..of_kind(Kind::Time) });
            side.whole = side.whole.max(Some((0, place)));
        } else if let Some(&(_, digits, fine)) = NUMBERS.iter().find(|(word, ..)| *word == form) {
            outline.variables.push(of_kind(Kind::Digits(digits)));
            let best = if digits == fine { &mut side.fraction } else { &mut side.whole };
            *best = (*best).max(Some((fine, place)));
        } else {
            let form =
                LOCAL.iter().fold(form.to_owned(), |form, (short, long)| form.replace(short, long));
            // A zone's abbreviation says no offset, since several zones share it.
            for (index, pattern) in form.split("%Z").enumerate() {
                if index > 0 {
                    outline.variables.push(of_kind(Kind::Word));
                }
                let rest = pattern.find('%').unwrap_or(pattern.len());
                outline.end().push_str(&pattern[..rest]);
                let pattern = pattern[rest..].to_owned();
                if pattern.is_empty() {
                    continue;
                }
                if sample(&pattern).is_none_or(|text| strtime::parse(&pattern, text).is_err()) {
                    return Err(format!("the pattern of %{{{argument}}}t cannot be read"));
                }
                side.pieces.push(outline.variables.len());
                outline.variables.push(Placeholder { pattern, ..of_kind(Kind::Strftime) });
            }
        }
        Ok(())
    }

    /// Names the variables that give the best time, and returns what has to put them together.
    pub(super) fn finish(
        self,
        outline: &mut Outline,
        has_duration: bool,
        names: &mut Names,
    ) -> Result<Vec<Clock>, String> {
        let [start, end] = self.0.each_ref().map(|side| side.precision(outline));
        if start.or(end).is_none() && self.0.iter().any(|side| !side.pieces.is_empty()) {
            return Err("its %{...}t do not give both the date and the time to the second".into());
        }
        // Two rounded times are further apart than the duration says, so then the finer one is enough.
        let is_used = [
            start.is_some() && !(has_duration && end > start),
            end.is_some() && !(has_duration && start >= end),
        ];
        let mut clocks = Vec::new();
        for ((side, time), _) in self.0.iter().zip(TIMES).zip(is_used).filter(|(_, used)| *used) {
            let (piece, fraction) = (format!("${time} piece"), format!("${time} fraction"));
            let pattern = if side.whole.is_some() { String::new() } else { side.pattern(outline) };
            let mut name =
                |place: usize, name: &str| name.clone_into(&mut outline.variables[place].name);
            match side.whole {
                Some((_, place)) => name(place, time),
                None => side.pieces.iter().for_each(|&place| name(place, &piece)),
            }
            let apart = side.fraction.filter(|_| side.whole.is_none_or(|(fine, _)| fine == 0));
            if let Some((_, place)) = apart {
                name(place, &fraction);
            }
            if apart.is_some() || side.whole.is_none() {
                let [time, piece, fraction] = [time, &piece, &fraction].map(|name| names.add(name));
                clocks.push(Clock { time, piece, fraction, pattern });
            }
        }
        Ok(clocks)
    }
}

impl Side {
    fn pattern(&self, outline: &Outline) -> String {
        let patterns = self.pieces.iter().map(|&place| &*outline.variables[place].pattern);
        patterns.collect::<Vec<_>>().join(JOINT)
    }

    /// How many digits of a second it has, if it is a whole time.
    fn precision(&self, outline: &Outline) -> Option<usize> {
        let pattern = self.pattern(outline);
        let read_back = sample(&pattern).and_then(|text| parse(&pattern, &text));
        let is_whole = self.whole.is_some() || read_back.is_some_and(|(time, _)| time == SAMPLE);
        is_whole.then(|| self.whole.max(self.fraction).map_or(0, |(fine, _)| fine))
    }
}

/// An afternoon, with no zero in any part.
const SAMPLE: Timestamp = Timestamp::constant(1_792_245_336, 0);

fn sample(pattern: &str) -> Option<String> {
    strtime::format(pattern, &SAMPLE.to_zoned_datetime(TimeZone::UTC)).ok()
}

/// Also returns whether the text has a zone.
fn parse(pattern: &str, text: &str) -> Option<(Timestamp, bool)> {
    let parsed = BrokenDownTime::parse(pattern, text).ok()?;
    match parsed.to_timestamp() {
        Ok(time) => Some((time, true)),
        Err(_) => Some((Offset::UTC.to_timestamp(parsed.to_datetime().ok()?).ok()?, false)),
    }
}

impl Clock {
    /// Puts the time into `fields`, as any other format writes one.
    pub(super) fn put_together(&self, fields: &mut Fields<'_>) {
        let time = self.read(fields);
        fields.retain(|(name, _)| *name != self.time);
        fields.extend(time.map(|time| (self.time, time.into())));
    }

    fn read(&self, fields: &Fields<'_>) -> Option<String> {
        let all = |wanted| {
            fields.iter().filter(move |(name, _)| *name == wanted).map(|(_, text)| &**text)
        };
        let (time, has_zone) = match all(self.time).next() {
            Some(whole) => {
                let time = values::time(whole)?;
                (Timestamp::from_microsecond(time.utc.0.try_into().ok()?).ok()?, time.has_zone)
            }
            None => parse(&self.pattern, &all(self.piece).collect::<Vec<_>>().join(JOINT))?,
        };
        let fraction =
            all(self.fraction).next().map(|digits| format!(".{digits}")).unwrap_or_default();
        Some(format!(
            "{:.0}{fraction}{}",
            Offset::UTC.to_datetime(time),
            if has_zone { "Z" } else { "" }
        ))
    }
}
