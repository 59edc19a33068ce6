//! A network between an app and Redis that can be made to fail.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Commands arrive, but their answers vanish.
    LoseAnswers,
    /// Commands are held up, and arrive only when they are [let through](Proxy::deliver_late).
    DelayCommands,
    /// Connections are closed at once.
    Refuse,
}

pub struct Proxy {
    pub port: u16,
    shared: Arc<Mutex<Shared>>,
}

#[derive(Default)]
struct Shared {
    fault: Fault,
    clients: Vec<TcpStream>,
    delayed: Vec<(TcpStream, Vec<u8>)>,
    replacement: Option<[String; 2]>,
    latency: Duration,
}

impl Proxy {
    pub fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let shared = Arc::downgrade(&proxy.shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(shared) = shared.upgrade() else { return };
                let refuses = shared.lock().unwrap().fault == Fault::Refuse;
                let (false, Ok(server)) = (refuses, TcpStream::connect(("127.0.0.1", server_port)))
                else {
                    continue;
                };
                let copy = |stream: &TcpStream| {
                    stream.try_clone().inspect(|copy| copy.set_nodelay(true).unwrap()).unwrap()
                };
                shared.lock().unwrap().clients.push(copy(&client));
                for (from, to, fault) in [
                    (&client, &server, Fault::DelayCommands),
                    (&server, &client, Fault::LoseAnswers),
                ] {
                    let (from, to, shared) = (copy(from), copy(to), Arc::clone(&shared));
                    thread::spawn(move || forward(from, to, fault, &shared));
                }
            }
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Ending a fault, or refusing, closes the open connections.
    pub fn set(&self, fault: Fault) {
        let mut shared = self.shared.lock().unwrap();
        if std::mem::replace(&mut shared.fault, fault) != Fault::None || fault == Fault::Refuse {
            shared.clients.drain(..).for_each(|client| drop(client.shutdown(Shutdown::Both)));
        }
    }

    /// Holds up everything by this long, in each direction.
    pub fn delay_by(&self, latency: Duration) {
        self.shared.lock().unwrap().latency = latency;
    }

    /// Replaces the next `old` that passes by `new`, which is as long.
    pub fn replace_once(&self, old: String, new: String) {
        self.shared.lock().unwrap().replacement = Some([old, new]);
    }

    /// Returns how many pieces there were.
    pub fn deliver_late(&self) -> usize {
        let delayed = std::mem::take(&mut self.shared.lock().unwrap().delayed);
        delayed.into_iter().map(|(mut server, bytes)| server.write_all(&bytes)).count()
    }
}

/// Once `fault` has struck, nothing more gets through on this connection, as with real TCP.
fn forward(mut from: TcpStream, mut to: TcpStream, fault: Fault, shared: &Mutex<Shared>) {
    let (mut buffer, mut is_struck) = (vec![0; 1 << 16], false);
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        shared.lock().unwrap().replacement.take_if(|[old, new]| {
            let place = buffer[..length].windows(old.len()).position(|text| text == old.as_bytes());
            place
                .map(|place| buffer[place..][..new.len()].copy_from_slice(new.as_bytes()))
                .is_some()
        });
        let latency = shared.lock().unwrap().latency;
        thread::sleep(latency);
        is_struck |= shared.lock().unwrap().fault == fault;
        if is_struck && fault == Fault::DelayCommands {
            shared
                .lock()
                .unwrap()
                .delayed
                .push((to.try_clone().unwrap(), buffer[..length].to_vec()));
        } else if !is_struck && to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    if !is_struck {
        let _ = to.shutdown(Shutdown::Write);
    }
}
