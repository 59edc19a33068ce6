//! The command, the example apps and the proxies, as processes on loopback.

use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use tempfile::TempDir;
use tower_quota_tests::manual::fenced;
use tower_quota_tests::redis::{free_port, until};

use crate::Endpoint;

const MANUAL: &str = include_str!("../../../../docs/serve.md");
const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");

/// It runs in a folder of its own. Dropping it is `kill -9`.
pub(crate) struct Program {
    pub(crate) process: Child,
    endpoint: Endpoint,
    folder: TempDir,
}

pub(crate) fn free_address() -> SocketAddr {
    ([127, 0, 0, 1], free_port()).into()
}

/// The program that the variable names, or else the one on the `PATH`.
fn installed(name: &str) -> Command {
    let mut command =
        Command::new(env::var(name.to_uppercase()).unwrap_or_else(|_| name.to_owned()));
    // nginx would take its own variable for a list of sockets.
    command.env_remove(name.to_uppercase());
    command
}

impl Program {
    /// The error is the log of one that has stopped without listening.
    fn start(
        command: &mut Command,
        address: SocketAddr,
        files: &[(&str, &str)],
    ) -> Result<Self, String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        let log = fs::File::create(folder.path().join("log")).unwrap();
        let spawned = command.current_dir(&folder).stdout(Stdio::null()).stderr(log).spawn();
        let process =
            spawned.unwrap_or_else(|error| panic!("{command:?}: {error}; run scripts/test"));
        let (mut program, mut has_stopped) =
            (Self { process, endpoint: Endpoint(address), folder }, false);
        until("it listens or stops", || {
            has_stopped = program.process.try_wait().unwrap().is_some();
            has_stopped || TcpStream::connect(address).is_ok()
        });
        if has_stopped { Err(program.log()) } else { Ok(program) }
    }

    pub(crate) fn serve(
        file: &str,
        arguments: &str,
        variables: &[(&str, &str)],
    ) -> Result<Self, String> {
        let (mut command, address) =
            (Command::new(env!("CARGO_BIN_EXE_tower-quota")), free_address());
        command
            .env_clear()
            .envs(variables.to_vec())
            .args(["serve", "p.toml"])
            .args(arguments.split_whitespace());
        if !arguments.contains("--listen") {
            command.args(["--listen", &address.to_string()]);
        }
        Self::start(&mut command, address, &[("p.toml", file)])
    }

    /// The example in this language. With no service to ask, it runs without its middleware.
    pub(crate) fn app(
        language: &str,
        service: Option<Endpoint>,
        variables: &[(&str, &str)],
    ) -> Self {
        let (mut command, address) = (installed(language), free_address());
        let (folder, port) = (format!("{EXAMPLES}/{language}"), address.port().to_string());
        match service {
            Some(service) => command.env("QUOTA_URL", format!("http://{}", service.0)),
            None => command.env("BARE", "1"),
        };
        match language {
            "python" => command.args([
                "-B",
                "-m",
                "uvicorn",
                "app:app",
                "--app-dir",
                &folder,
                "--port",
                &port,
            ]),
            _ => command.arg(folder + "/app.js").env("PORT", port),
        };
        Self::start(command.envs(variables.to_vec()), address, &[]).unwrap()
    }

    /// An ASGI app with this source, and a copy of the middleware beside it.
    pub(crate) fn python(source: &str) -> Self {
        let (mut command, address) = (installed("python"), free_address());
        command.args([
            "-m",
            "uvicorn",
            "app:app",
            "--no-proxy-headers",
            "--port",
            &address.port().to_string(),
        ]);
        let middleware = fs::read_to_string(format!("{EXAMPLES}/python/quota.py")).unwrap();
        Self::start(&mut command, address, &[("app.py", source), ("quota.py", &middleware)])
            .unwrap()
    }

    /// With the manual's configuration, in which `edit` may add what a site has of its own.
    pub(crate) fn proxy(
        name: &str,
        service: Endpoint,
        app: Endpoint,
        edit: impl Fn(&str) -> String,
    ) -> Self {
        let (mut command, address) = (installed(name), free_address());
        let section =
            MANUAL.split("### ").find(|section| section.to_lowercase().starts_with(name)).unwrap();
        let block = edit(fenced(section).next().unwrap().1)
            .replace("127.0.0.1:8429", &service.0.to_string())
            .replace("127.0.0.1:3000", &app.0.to_string());
        let text = match name {
            "nginx" => {
                command.args(["-e", "stderr", "-p", ".", "-c", "proxy.yml"]);
                let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
                    .map(|kind| format!("{kind}_temp_path .;"));
                let site = block.replace("listen 8080", &format!("listen {address}"));
                format!(
                    "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {} {site} }}",
                    folders.concat()
                )
            }
            "caddy" => {
                command.args(["run", "--adapter", "caddyfile", "--config", "proxy.yml"]);
                command.envs(["XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, ".")));
                let site = block.replacen(":8080", &format!(":{}", address.port()), 1);
                format!("{{\nadmin off\ndefault_bind 127.0.0.1\n}}\n{site}")
            }
            _ => {
                command.args([
                    "--providers.file.filename=proxy.yml",
                    "--global.checkNewVersion=false",
                ]);
                command.arg(format!("--entryPoints.web.address={address}"));
                block
            }
        };
        Self::start(&mut command, address, &[("proxy.yml", &text)]).unwrap()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    pub(crate) fn terminate(&self) {
        let kill = format!("kill -TERM {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

impl Deref for Program {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
