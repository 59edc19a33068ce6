//! Following a gRPC response to the status at its end.

use http::{HeaderMap, StatusCode};

use crate::grpc::{Grpc, STATUS, effective_status, http_status};

const BASE64: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
/// The flag of the frame in which gRPC-Web has its trailers.
const TRAILERS: u8 = 0x80;
/// No more of that frame is read.
const MAX_TRAILERS: usize = 1 << 16;

/// Finds the status of a gRPC response whose head has none. It is in the trailers, which gRPC-Web
/// sends as the last frame of the body.
#[derive(Debug, Default)]
pub struct GrpcEnding {
    is_text: bool,
    /// The bits of base64 that do not make a byte yet, and how many they are.
    bits: (u16, u8),
    /// The flags and length of the frame that is being read, and then any trailers.
    frame: Vec<u8>,
    /// What is left of the message that is being passed over.
    unread: usize,
    has_message: bool,
}

impl GrpcEnding {
    /// `None` unless this is the head of a gRPC response whose status is yet to come.
    pub fn after(status: StatusCode, headers: &HeaderMap) -> Option<Self> {
        let grpc = Grpc::of(headers)?;
        let is_open = status == StatusCode::OK && !headers.contains_key(STATUS);
        is_open.then(|| Self { is_text: grpc.is_text(), ..Self::default() })
    }

    /// Whether the body has begun a message.
    pub fn has_message(&self) -> bool {
        self.has_message
    }

    /// The HTTP status that means the same as these trailers.
    pub fn of_trailers(trailers: &HeaderMap) -> u16 {
        effective_status(StatusCode::OK, trailers)
    }

    /// Takes in the next piece of the body, and returns the same status once that has held trailers.
    pub fn read(&mut self, data: &[u8]) -> Option<u16> {
        if !self.is_text {
            return self.read_frames(data);
        }
        data.iter().find_map(|digit| {
            let byte = self.decode(*digit)?;
            self.read_frames(&[byte])
        })
    }

    /// Each piece of the body has padding of its own, and can be cut anywhere on its way.
    fn decode(&mut self, digit: u8) -> Option<u8> {
        let Some(value) = BASE64.iter().position(|&known| known == digit) else {
            self.bits = (0, 0);
            return None;
        };
        let (bits, count) = (self.bits.0 << 6 | value as u16, self.bits.1 + 6);
        self.bits = (bits, count % 8);
        (count >= 8).then(|| (bits >> (count - 8)) as u8)
    }

    fn read_frames(&mut self, mut data: &[u8]) -> Option<u16> {
        loop {
            let passed = self.unread.min(data.len());
            self.unread -= passed;
            let (&byte, rest) = data[passed..].split_first()?;
            data = rest;
            self.frame.push(byte);
            let Some((&[flags, length @ ..], trailers)) = self.frame.split_first_chunk::<5>()
            else {
                continue;
            };
            let length = u32::from_be_bytes(length) as usize;
            if flags & TRAILERS == 0 {
                (self.has_message, self.unread) = (true, length);
                self.frame.clear();
            } else if trailers.len() >= length.min(MAX_TRAILERS) {
                let mut lines = trailers.split(|&byte| byte == b'\n');
                let code = lines.find_map(|line| line.strip_prefix(b"grpc-status:"));
                return Some(http_status(code.unwrap_or_default(), StatusCode::OK));
            }
        }
    }
}
