//! Headless Chromium, driven as a person would drive it.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::{Value, json};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Browser {
    pub(crate) client: Client,
    _driver: Driver,
}

struct Driver {
    process: Child,
    folder: TempDir,
}

impl Drop for Driver {
    fn drop(&mut self) {
        // Chromium ends when its pipe to the driver closes.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Driver {
    /// Returns the driver and its port.
    fn start() -> (Self, u16) {
        let folder = TempDir::new().unwrap();
        let program = std::env::var_os("CHROMEDRIVER").unwrap_or_else(|| "chromedriver".into());
        let mut process = Command::new(program)
            .arg("--port=0")
            .env("TMPDIR", folder.path())
            .stdout(Stdio::piped())
            .spawn()
            .expect("ChromeDriver should be in CHROMEDRIVER or on the PATH; run scripts/test");
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let driver = Self { process, folder };
        let port = lines.find_map(|line| {
            line.ok()?.split_once("successfully on port ")?.1.trim_end_matches('.').parse().ok()
        });
        std::thread::spawn(move || lines.map_while(Result::ok).for_each(drop));
        (driver, port.expect("ChromeDriver should print its port"))
    }
}

impl Browser {
    pub(crate) async fn on_a_desktop(url: &str) -> Self {
        Self::open(url, json!({ "width": 1280, "height": 900, "mobile": false, "touch": false }))
            .await
    }

    pub(crate) async fn on_a_phone(url: &str) -> Self {
        Self::open(url, json!({ "width": 360, "height": 740, "mobile": true, "touch": false }))
            .await
    }

    async fn open(url: &str, screen: Value) -> Self {
        let (driver, port) = Driver::start();
        let mut args = vec![
            "--headless",
            "--remote-debugging-pipe",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        // Chromium's sandbox does not start for root.
        if driver.folder.path().metadata().unwrap().uid() == 0 {
            args.push("--no-sandbox");
        }
        let options = json!({ "args": args, "mobileEmulation": { "deviceMetrics": screen } });
        let client = ClientBuilder::new(HttpConnector::new())
            .capabilities([("goog:chromeOptions".to_owned(), options)].into_iter().collect())
            .connect(&format!("http://127.0.0.1:{port}"))
            .await
            .unwrap();
        client.goto(url).await.unwrap();
        Self { client, _driver: driver }
    }

    pub(crate) async fn evaluate(&self, expression: &str) -> Value {
        self.client.execute(&format!("return {expression}"), Vec::new()).await.unwrap()
    }

    /// Repeats `attempt` until it works, since the page changes as its polls are answered.
    async fn eventually(&self, what: &str, attempt: impl AsyncFn() -> Option<()>) {
        let start = Instant::now();
        while attempt().await.is_none() {
            if start.elapsed() > PATIENCE {
                let page = self.evaluate("document.body.innerText").await;
                panic!("could not {what} on this page:\n{}", page.as_str().unwrap());
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Waits until `text` is visible in the element that the CSS selector `place` finds.
    pub(crate) async fn see(&self, place: &str, text: &str) {
        self.eventually(&format!("see {text:?} in {place}"), async || {
            let shown = self.client.find(Locator::Css(place)).await.ok()?.text().await.ok()?;
            shown.contains(text).then_some(())
        })
        .await;
    }

    pub(crate) async fn press(&self, place: &str, label: &str) {
        let button = format!(".//button[normalize-space() = '{label}']");
        self.eventually(&format!("press {label:?} in {place}"), async || {
            let place = self.client.find(Locator::Css(place)).await.ok()?;
            let button = place.find(Locator::XPath(&button)).await.ok()?;
            // The driver would leave it under the bar at the top.
            let scroll = "arguments[0].scrollIntoView({ block: 'center' })";
            self.client.execute(scroll, vec![json!(button)]).await.ok()?;
            button.click().await.ok()
        })
        .await;
    }

    /// Replaces the text of a field. A newline at the end submits its form.
    pub(crate) async fn fill(&self, field: &str, text: &str) {
        self.eventually(&format!("fill {field}"), async || {
            let field = self.client.find(Locator::Css(field)).await.ok()?;
            field.clear().await.ok()?;
            field.send_keys(text).await.ok()
        })
        .await;
    }

    /// Confirms the open dialog, and waits for the server to accept the change.
    pub(crate) async fn confirm(&self, verb: &str) {
        self.press("dialog[open]", verb).await;
        self.eventually("see the dialog close", async || {
            self.client.find(Locator::Css("dialog:not([open])")).await.ok().map(drop)
        })
        .await;
    }

    pub(crate) async fn assert_fits_the_screen(&self) {
        let overflow =
            "document.documentElement.scrollWidth - document.documentElement.clientWidth";
        assert_eq!(self.evaluate(overflow).await, 0);
    }

    pub(crate) async fn close(self) {
        self.client.close().await.unwrap();
    }
}
