//! Real Redis servers on free loopback ports, stopped when dropped.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use redis::FromRedisValue;
use tempfile::TempDir;

#[derive(Debug)]
pub struct Redis {
    pub port: u16,
    process: Option<Child>,
    directory: TempDir,
    arguments: Vec<String>,
    password: Option<String>,
}

/// A port below the range that the system gives to outgoing connections, so that it stays free
/// while a server on it is down.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let candidate = || {
        12_000
            + ((std::process::id() * 211 + u32::from(NEXT.fetch_add(1, Relaxed))) % 20_000) as u16
    };
    std::iter::repeat_with(candidate)
        .take(1000)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// Waits for what a server does in its own time.
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

impl Redis {
    pub fn start() -> Self {
        Self::with("", &[])
    }

    /// A server with these lines in its configuration, and these further arguments.
    pub fn with(configuration: &str, arguments: &[&str]) -> Self {
        let (port, directory) = (free_port(), tempfile::tempdir().unwrap());
        let common = format!("port {port}\nbind 127.0.0.1\ndir {}\n", directory.path().display());
        let data = if arguments.contains(&"--sentinel") {
            ""
        } else {
            "save \"\"\nrepl-diskless-sync-delay 0\n"
        };
        fs::write(directory.path().join("server.conf"), format!("{common}{data}{configuration}\n"))
            .unwrap();
        let password = configuration
            .lines()
            .find_map(|line| line.strip_prefix("requirepass "))
            .map(str::to_owned);
        let mut server = Self {
            port,
            process: None,
            directory,
            arguments: arguments.iter().map(|&one| one.into()).collect(),
            password,
        };
        server.restart();
        server
    }

    pub fn restart(&mut self) {
        self.kill();
        let spawn = |program: String| {
            let mut command = Command::new(program);
            command
                .arg(self.directory.path().join("server.conf"))
                .args(&self.arguments)
                .stdout(Stdio::null())
                .spawn()
                .ok()
        };
        let programs = env::var("REDIS_SERVER")
            .map_or_else(|_| vec!["valkey-server".into(), "redis-server".into()], |one| vec![one]);
        self.process = Some(
            programs
                .into_iter()
                .find_map(spawn)
                .expect("no valkey-server or redis-server; run scripts/test"),
        );
        until("the server answers", || self.try_run::<String>("PING").is_ok());
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = (process.kill(), process.wait());
        }
    }

    /// Stops or resumes the process. While it is stopped, its port accepts and never answers.
    pub fn freeze(&self, frozen: bool) {
        crate::process::pause(self.process.as_ref().unwrap(), frozen);
    }

    pub fn url(&self) -> String {
        let credentials = self
            .password
            .as_ref()
            .map(|password| format!(":{}@", password.replace('@', "%40")))
            .unwrap_or_default();
        format!("redis://{credentials}127.0.0.1:{}", self.port)
    }

    pub fn connection(&self) -> redis::RedisResult<redis::Connection> {
        redis::Client::open(self.url())?.get_connection()
    }

    fn try_run<T: FromRedisValue>(&self, line: &str) -> redis::RedisResult<T> {
        redis::Cmd::new().arg(line.split(' ').collect::<Vec<_>>()).query(&mut self.connection()?)
    }

    pub fn run<T: FromRedisValue>(&self, line: &str) -> T {
        self.try_run(line).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    /// A figure from `INFO`.
    pub fn info(&self, name: &str) -> u64 {
        let info: String = self.run("INFO everything");
        let line = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        line.unwrap().trim().parse().unwrap()
    }

    pub fn says(&self, line: &str, text: &str) -> bool {
        self.try_run::<redis::Value>(line).is_ok_and(|answer| format!("{answer:?}").contains(text))
    }

    /// The limiter's keys, without its probes and journals.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.run("KEYS *");
        keys.retain(|key| !key.ends_with(":probe") && !key.ends_with(":journal"));
        keys.sort();
        keys
    }

    /// How often the script that decides has run. It begins with an `MGET`, which polling never sends.
    pub fn script_calls(&self) -> u64 {
        self.calls_of("mget")
    }

    /// How often the server has run `command`, in scripts too.
    pub fn calls_of(&self, command: &str) -> u64 {
        calls_in(&self.run::<String>("INFO commandstats"), command)
    }
}

fn calls_in(stats: &str, command: &str) -> u64 {
    let figures = stats.split_once(&format!("cmdstat_{command}:calls="));
    figures.map_or(0, |(_, rest)| rest.split(',').next().unwrap().parse().unwrap())
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Three primaries with a third of the slots each, then `replicas` replicas of the first.
pub fn cluster(replicas: usize) -> Vec<Redis> {
    cluster_with(replicas, String::new)
}

/// The same, with what `more` gives in each node's configuration.
pub fn cluster_with(replicas: usize, more: impl Fn() -> String) -> Vec<Redis> {
    let buses: Vec<_> = (0..3 + replicas).map(|_| free_port()).collect();
    let node = |bus| {
        Redis::with(
            &format!(
                "cluster-enabled yes\ncluster-port {bus}\ncluster-node-timeout 2000\n{}",
                more()
            ),
            &[],
        )
    };
    let nodes: Vec<_> = buses.iter().map(node).collect();
    for (index, slots) in ["0 5460", "5461 10922", "10923 16383"].into_iter().enumerate() {
        nodes[index].run::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        nodes[index].run::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
    }
    for (index, node) in nodes.iter().enumerate() {
        (0..index).for_each(|other| {
            node.run(&format!("CLUSTER MEET 127.0.0.1 {} {}", nodes[other].port, buses[other]))
        });
    }
    until("the cluster forms", || {
        nodes.iter().all(|node| node.says("CLUSTER INFO", "cluster_state:ok"))
    });
    for replica in &nodes[3..] {
        replica.run::<()>(&format!("CLUSTER REPLICATE {}", nodes[0].run::<String>("CLUSTER MYID")));
        until("the replica is in step", || {
            replica.says("INFO replication", "master_link_status:up")
        });
        until("all know the replica", || {
            nodes.iter().all(|node| node.says("CLUSTER NODES", "slave"))
        });
    }
    nodes
}

pub fn cluster_setting(nodes: &[Redis]) -> String {
    format!("cluster = {:?}", nodes.iter().map(Redis::url).collect::<Vec<_>>())
}
