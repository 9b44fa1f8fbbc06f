//! Serves the metrics and the health check, on a thread of its own so that it answers while the folder does not.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::encoding::prometheus_text;

use super::metrics::Metrics;
use crate::output::tell;

/// The watcher is unhealthy once a round of the folder has taken this long.
const STALLED: Duration = Duration::from_secs(30);

/// Parses `PORT` or `:PORT`, which are on loopback, or `HOST:PORT`.
pub(super) fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let on_loopback =
        text.strip_prefix(':').unwrap_or(text).parse::<u16>().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    let found = on_loopback.ok().or_else(|| text.to_socket_addrs().ok()?.next());
    found.ok_or_else(|| "needed a port, such as 9464, or an address of this host with one, such as 0.0.0.0:9464".into())
}

pub(super) fn start(address: SocketAddr) -> anyhow::Result<Arc<Metrics>> {
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen at {address}"))?;
    listener.set_nonblocking(true)?;
    tell(format_args!("note: serving http://{}/metrics and /healthz", listener.local_addr()?));
    let (metrics, runtime) =
        (Arc::new(Metrics::new()), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let routes =
        Router::new().route("/metrics", get(scrape)).route("/healthz", get(health)).route("/health", get(health));
    let server = axum::serve(listener, routes.with_state(metrics.clone()));
    std::thread::spawn(move || runtime.block_on(async { server.await }));
    Ok(metrics)
}

async fn scrape(State(metrics): State<Arc<Metrics>>) -> impl IntoResponse {
    let text = metrics.text().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
    text.map(|text| ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
}

/// Of the watcher, and not of the job: to restart a watcher mends no hang.
async fn health(State(metrics): State<Arc<Metrics>>) -> impl IntoResponse {
    match metrics.age() {
        age if age < STALLED => (StatusCode::OK, "ok\n".to_owned()),
        age => (StatusCode::SERVICE_UNAVAILABLE, format!("the folder has not answered for {} s\n", age.as_secs())),
    }
}
