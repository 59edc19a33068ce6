use axum::extract::ws::{Message, WebSocketUpgrade};
use axum::response::Response;
use tower_quota::SocketPermit;

pub async fn chat(upgrade: WebSocketUpgrade, permit: SocketPermit) -> Response {
    upgrade.on_upgrade(async move |mut socket| {
        loop {
            let text = tokio::select! {
                _ = permit.banned() => break,
                message = socket.recv() => match message {
                    Some(Ok(Message::Text(text))) => text,
                    Some(Ok(_)) => continue,
                    _ => break,
                },
            };
            let reply = match permit.check("messages").await {
                Ok(_) => Message::Text(text),
                Err(refusal) => Message::text(refusal.to_string()),
            };
            if socket.send(reply).await.is_err() {
                break;
            }
        }
    })
}
