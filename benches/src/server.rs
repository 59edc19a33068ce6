//! A Redis server for one section.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, command};

pub(crate) struct Server {
    process: Child,
    pub(crate) url: String,
}

impl Server {
    pub(crate) fn start() -> Result<Self, Error> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let mut server = Command::new(command::installed("redis-server")?);
        let process = server
            .args(["--port", &port, "--bind", "127.0.0.1", "--save", ""])
            .stdout(Stdio::null())
            .spawn()?;
        thread::sleep(Duration::from_millis(500));
        Ok(Self { process, url: format!("redis://127.0.0.1:{port}") })
    }

    pub(crate) fn script_calls(&self) -> Result<u64, Error> {
        let mut connection = redis::Client::open(&*self.url)?.get_connection()?;
        let stats: String = redis::cmd("INFO").arg("commandstats").query(&mut connection)?;
        let calls = |line: &str| {
            line.strip_prefix("cmdstat_eval")?.split(['=', ',']).nth(1)?.parse::<u64>().ok()
        };
        Ok(stats.lines().filter_map(calls).sum())
    }

    pub(crate) fn used_memory(&self) -> Result<u64, Error> {
        let mut connection = redis::Client::open(&*self.url)?.get_connection()?;
        let info: redis::InfoDict = redis::cmd("INFO").arg("memory").query(&mut connection)?;
        Ok(info.get("used_memory").ok_or("the server does not say how much memory it uses")?)
    }

    /// Another way to the server, on which each command takes `delay` longer.
    pub(crate) fn url_with_delay(&self, delay: Duration) -> Result<String, Error> {
        let (listener, server) =
            (TcpListener::bind("127.0.0.1:0")?, self.url.replace("redis://", ""));
        let url = format!("redis://{}", listener.local_addr()?);
        thread::spawn(move || {
            listener.incoming().try_for_each(|client| {
                let (client, server) = (client?, TcpStream::connect(&server)?);
                forward(client.try_clone()?, server.try_clone()?, delay)?;
                forward(server, client, Duration::ZERO)
            })
        });
        Ok(url)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, pieces) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        pieces.into_iter().try_for_each(|(due, piece)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&piece)
        })
    });
    Ok(())
}
