//! The manual's recipe for WebSockets, with a real client.

use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::Request;
use axum::extract::ws::WebSocketUpgrade;
use axum::{Router, middleware, routing};
use futures_util::{SinkExt, StreamExt};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async};
use tower_quota::{Identity, Limit, SocketPermit};
use tower_quota_tests::api::{Api, get, one, policy};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::server::{eventually, serve};

use crate::chat::chat;
use crate::recipes::snippet;

type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

fn recipe() -> Api {
    assert_eq!(snippet("WebSockets", "rust"), include_str!("chat.rs"));
    Api::new(snippet("WebSockets", "toml"))
}

/// The query is the user, and its plan too.
async fn start(app: Router) -> SocketAddr {
    let authenticate = async |mut request: Request| {
        let user = request.uri().query().unwrap_or_default();
        let mut identity = Identity::new().with("user", user).with("plan", user);
        if user == "own" {
            identity = identity.with_limit("messages", Limit::per_minute(5).unwrap());
        }
        request.extensions_mut().insert(identity);
        request
    };
    serve(app.layer(middleware::map_request(authenticate))).await
}

fn chat_app(api: &Api) -> Router {
    Router::new().route("/chat", routing::get(chat)).layer(api.layer.clone())
}

async fn connect(address: SocketAddr, user: &str) -> Result<Socket, u16> {
    match connect_async(format!("ws://{address}/chat?{user}")).await {
        Ok((socket, _)) => Ok(socket),
        Err(Error::Http(response)) => Err(response.status().as_u16()),
        Err(error) => panic!("{error}"),
    }
}

async fn say(socket: &mut Socket) -> String {
    socket.send(Message::text("hello")).await.unwrap();
    socket.next().await.unwrap().unwrap().into_text().unwrap().to_string()
}

async fn echoes(socket: &mut Socket, times: usize) -> usize {
    let mut echoes = 0;
    for _ in 0..times {
        echoes += usize::from(say(socket).await == "hello");
    }
    echoes
}

#[tokio::test]
async fn a_socket_holds_its_slot_until_it_closes() {
    let (api, logs) = (recipe(), Logs::capture());
    let behind_two_layers = chat_app(&api).layer(api.layer.only(["sockets"]).unwrap());
    for (app, user) in [(chat_app(&api), "ann"), (behind_two_layers, "bob")] {
        let address = start(app).await;
        let (first, mut second) =
            (connect(address, user).await.unwrap(), connect(address, user).await.unwrap());
        assert_eq!(say(&mut second).await, "hello");
        assert_eq!(connect(address, user).await.err(), Some(429));
        drop(first);
        eventually("the slot is free", async || connect(address, user).await.is_ok()).await;
    }
    assert_eq!(logs.with("SocketPermit"), Vec::<String>::new());
}

#[tokio::test]
async fn messages_count_under_the_callers_plan_and_own_limit() {
    let api = recipe();
    let address = start(chat_app(&api)).await;
    for (user, expected) in [("ann", 29), ("pro", 40), ("own", 4)] {
        assert_eq!(
            echoes(&mut connect(address, user).await.unwrap(), 40).await,
            expected,
            "{user}"
        );
    }
    api.advance(4.0);
    let mut socket = connect(address, "ann").await.unwrap();
    assert_eq!(echoes(&mut socket, 1).await, 1);
    assert!(say(&mut socket).await.ends_with("user-rate; retry after 2 s"));
}

#[tokio::test]
async fn an_idle_socket_learns_of_a_ban() {
    let api = recipe();
    let (address, limiter) = (start(chat_app(&api)).await, api.layer.limiter());
    let mut bystander = connect(address, "ann").await.unwrap();
    for user in ["here", "everywhere", "reloaded"] {
        let mut socket = connect(address, user).await.unwrap();
        assert_eq!(say(&mut socket).await, "hello");
        match user {
            "here" => limiter.ban("sockets", user, None).await.unwrap(),
            "everywhere" => limiter.ban_everywhere("user=everywhere", None).await.unwrap(),
            _ => {
                api.reload(&format!("{}plans.reloaded = 'blocked'", snippet("WebSockets", "toml")))
            }
        }
        api.advance(1.0);
        let end = tokio::time::timeout(Duration::from_secs(30), socket.next()).await.unwrap();
        assert!(!matches!(end, Some(Ok(Message::Text(_)))), "{user}");
    }
    assert_eq!(say(&mut bystander).await, "hello");
}

#[tokio::test]
async fn an_upgrade_that_leaves_its_slot_behind_is_logged_once_with_the_fix() {
    let (api, logs) = (recipe(), Logs::capture());
    let forgetful = async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |mut socket| drop(socket.recv().await))
    };
    let address =
        start(Router::new().route("/chat", routing::get(forgetful)).layer(api.layer.clone())).await;
    let _sockets = [connect(address, "ann").await.unwrap(), connect(address, "bob").await.unwrap()];
    let lines = logs.with("take a `SocketPermit`");
    assert!(lines.len() == 1 && lines[0].contains("policy=\"sockets\""), "{lines:?}");
}

#[tokio::test]
async fn a_socket_goes_by_its_requests_headers_and_conditions() {
    let file = "identity = { key = 'header:x-key', agent = 'header:user-agent' }\n".to_owned()
        + &one("limit = '10/min'; key = 'key'; paths = '/other'; when.agent = { not = 'ours' }")
        + &policy("door", "limit = '9/min'");
    let api = Api::new(&file);
    let open = async |call: tower_quota_tests::api::Call| {
        let handler = async |request: Request| {
            Ok::<_, std::convert::Infallible>(axum::response::IntoResponse::into_response(
                axum::Extension(SocketPermit::of(&request).unwrap()),
            ))
        };
        let service = tower::Layer::layer(&api.layer, tower::service_fn(handler));
        let mut response = tower::ServiceExt::oneshot(service, call.request()).await.unwrap();
        response.extensions_mut().remove::<SocketPermit>().unwrap()
    };
    let (theirs, ours) = (
        open(get("/").header("x-key", "k")).await,
        open(get("/").header("user-agent", "ours")).await,
    );
    assert_eq!(theirs.spend("p", 7).await.unwrap().standing().unwrap().remaining, 3);
    assert_eq!(api.admitted(&get("/other").header("x-key", "k"), 5), 3);
    assert_eq!(theirs.check("p").await.unwrap_err().status(), 429);
    theirs.limiter().reset("p", &theirs).await.unwrap();
    assert!(theirs.check("p").await.is_ok() && ours.spend("p", 99).await.is_ok());

    theirs.limiter().ban("door", "192.0.2.1", None).await.unwrap();
    assert_eq!(theirs.check("p").await.unwrap_err().reason(), "banned");
    assert!(SocketPermit::of(&get("/").request()).is_none());
}

#[tokio::test]
async fn a_socket_minds_only_its_own_layers_policies_and_no_exemption_by_path() {
    let file = "identity = { user = 'extension', plan = 'extension' }\n[[exempt]]\nmethods = 'GET'\npolicies = 'messages'\n".to_owned()
+ &policy("messages", "limit = '3/min'; key = 'user'") + &policy("elsewhere", "limit = '3/min'; key = 'user'; plans.ann = 'blocked'");
    let api = Api::new(&file);
    let app = Router::new()
        .route("/chat", routing::get(chat))
        .layer(api.layer.only(["messages"]).unwrap());
    let mut socket = connect(start(app).await, "ann").await.unwrap();
    api.reload(&file);
    assert_eq!(echoes(&mut socket, 5).await, 3);
}
