use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tempfile::TempDir;
use tower_quota::Watch;
use tower_quota_tests::api::{Api, get, one, policy};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::server::eventually;

#[test]
fn spending_is_kept_and_the_new_count_applies_at_once() {
    let api = Api::new(&one("limit = '5/min'"));
    assert_eq!(api.admitted(&get("/"), 9), 5);
    api.reload(&one("limit = '10/min'"));
    assert_eq!(api.admitted(&get("/"), 2), 2);
    assert_eq!(api.send(&get("/")).field("ratelimit"), r#""p";r=2;t=12"#);
    api.reload(&one("limit = '4/min'"));
    assert_eq!(api.send(&get("/")).items("ratelimit", ["r", "t"])[0].1, 0);
}

#[test]
fn raising_max_keys_spreads_the_keys_over_more_maps_and_loses_none() {
    let file = |max_keys| format!("store.max_keys = {max_keys}\n{}", one("limit = '2/min'"));
    let (api, peer) =
        (Api::new(&file(300)), |n: u32| get("/").from(&format!("10.0.{}.{}", n / 256, n % 256)));
    (0..300).for_each(|n| _ = api.send(&peer(n)));
    api.reload(&file(10_000_000));
    assert!(format!("{:?}", api.store).contains("maps: 1632"), "{:?}", api.store);
    assert_eq!(
        [0..150, 300..450].map(|peers| peers.map(|n| api.admitted(&peer(n), 3)).sum::<usize>()),
        [150, 300]
    );
    assert_eq!(api.store.keys(), 450);
    api.advance(60.0);
    api.admitted(&get("/"), 100);
    assert_eq!(api.store.keys(), 1);
}

#[test]
fn a_dropped_policys_keys_go_with_it() {
    let api = Api::new(&one("limit = '5/min'"));
    api.send(&get("/"));
    api.reload(&policy("other", "limit = '5/min'"));
    assert_eq!(api.store.keys(), 0);
}

#[test]
fn a_request_sees_the_old_policies_or_the_new_and_never_a_mix() {
    let file = |count: u32| {
        ["a", "b"].map(|name| policy(name, &format!("limit = '{count}/day'"))).concat()
    };
    let (api, done) = (Api::new(&file(100_000)), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..100_000)
                .take_while(|_| !done.load(Relaxed))
                .for_each(|round| api.reload(&file(100_000 + round)))
        });
        for sent in 1..=3000 {
            let reply = api.send(&get("/"));
            let (limits, standings) =
                (reply.items("ratelimit-policy", ["q", "w"]), reply.items("ratelimit", ["r", "t"]));
            assert_eq!(
                (limits[0].1, standings[0].1, standings[1].1),
                (limits[1].1, limits[0].1 - sent, limits[0].1 - sent)
            );
        }
        done.store(true, Relaxed);
    });
}

struct Watched {
    api: Api,
    directory: TempDir,
}

impl Watched {
    fn new() -> Self {
        Self { api: Api::new(&one("limit = '99/s'")), directory: tempfile::tempdir().unwrap() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write(&self, name: &str, count: u64) {
        fs::write(self.path(name), one(&format!("limit = '{count}/min'"))).unwrap();
    }

    fn watch(&self) -> Watch {
        self.api.layer.limiter().watch(self.path("p.toml")).unwrap()
    }

    fn count(&self) -> u64 {
        self.api.layer.limiter().policies().settings().policies[0].limit.count()
    }

    async fn reaches(&self, count: u64) {
        eventually("the file is reloaded", async || self.count() == count).await;
    }
}

#[tokio::test]
async fn watching_follows_writes_and_an_editors_renames_until_it_is_dropped() {
    let watched = Watched::new();
    watched.write("p.toml", 1);
    let watch = watched.watch();
    assert_eq!(watched.count(), 1);
    for count in [2, 4] {
        watched.write("p.toml.swp", count);
        fs::rename(watched.path("p.toml.swp"), watched.path("p.toml")).unwrap();
        watched.reaches(count).await;
        watched.write("p.toml", count + 1);
        watched.reaches(count + 1).await;
    }
    drop(watch);
    watched.write("p.toml", 9);
    // The watcher runs on the system's time, and this is three times what it takes to act.
    tokio::time::sleep(Duration::from_millis(1200)).await;
    assert_eq!(watched.count(), 5);
}

#[cfg(unix)]
#[tokio::test]
async fn watching_survives_a_config_maps_symlink_swaps() {
    use std::os::unix::fs::symlink;
    let watched = Watched::new();
    let publish = |version: u64| {
        fs::create_dir(watched.path(&format!("..{version}"))).unwrap();
        watched.write(&format!("..{version}/p.toml"), version);
        symlink(format!("..{version}"), watched.path("..data_tmp")).unwrap();
        fs::rename(watched.path("..data_tmp"), watched.path("..data")).unwrap();
    };
    publish(1);
    symlink("..data/p.toml", watched.path("p.toml")).unwrap();
    let _watch = watched.watch();
    for version in 2..4 {
        publish(version);
        fs::remove_dir_all(watched.path(&format!("..{}", version - 1))).unwrap();
        watched.reaches(version).await;
    }
}

#[tokio::test]
async fn a_bad_or_absent_file_is_logged_and_the_old_policies_stay() {
    let (logs, watched) = (Logs::capture(), Watched::new());
    assert!(watched.api.layer.limiter().watch(watched.path("p.toml")).is_err());
    watched.write("p.toml", 1);
    let (_watch, path) = (watched.watch(), watched.path("p.toml"));
    watched.write("p.toml", 0);
    eventually("the error is logged", async || {
        logs.anywhere(&["old policies stay", path.to_str().unwrap(), "line 3"])
    })
    .await;
    fs::remove_file(&path).unwrap();
    eventually("the loss is logged", async || {
        logs.anywhere(&[path.to_str().unwrap(), "cannot read"])
    })
    .await;
    assert_eq!(watched.count(), 1);
    watched.write("p.toml", 2);
    watched.reaches(2).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_half_written_file_waits_for_its_writer_even_if_it_is_valid() {
    let watched = Watched::new();
    watched.write("p.toml", 1);
    let _watch = watched.watch();
    let mut file = fs::File::create(watched.path("p.toml")).unwrap();
    file.write_all(one("limit = '2/min'").as_bytes()).unwrap();
    tokio::time::sleep(Duration::from_millis(1200)).await;
    assert_eq!(watched.count(), 1);
    file.write_all(policy("second", "limit = '1/s'").as_bytes()).unwrap();
    drop(file);
    watched.reaches(2).await;
    assert_eq!(watched.api.layer.limiter().policies().settings().policies.len(), 2);
}

#[test]
fn no_reload_takes_a_manual_policy_from_the_handler_that_checks_it() {
    use tower_quota_tests::api::{now, policies, policy};
    let (other, login) =
        (one("limit = '9/min'"), |key| policy("login", &format!("limit = '2/min'; key = {key}")));
    let check = |api: &Api| {
        now(api.layer.limiter().check("login", "ann"))
            .map(drop)
            .map_err(|refusal| refusal.reason().to_owned())
    };

    let api = Api::new(&(other.clone() + &login("'manual'")));
    assert_eq!(check(&api), Ok(()));
    for file in [other.clone(), other.clone() + &login("'ip'")] {
        let error = api.layer.limiter().reload(policies(&file)).unwrap_err().to_string();
        assert!(error.contains("\"login\"") && error.contains("keep that name"), "{error}");
    }
    assert_eq!([check(&api), check(&api)], [Ok(()), Err("manual-rate".into())]);

    let api = Api::new(&(other.clone() + &login("'manual'")));
    api.reload(&other);
    assert_eq!(
        [(); 3].map(|()| check(&api)),
        [Ok(()), Ok(()), Err("manual-rate".into())],
        "dropped before its first check"
    );
}
