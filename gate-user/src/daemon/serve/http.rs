//! Serves `/metrics`.

use std::{convert::Infallible, time::Duration};

use http_body_util::Full;
use hyper::{
    Request, Response, StatusCode, body::Bytes, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use super::{Gates, clients::Clients};
use crate::{daemon::runtime::ACCEPT_RETRY, metrics};

const PATIENCE: Duration = Duration::from_secs(3);

pub async fn serve(listener: TcpListener, gates: Gates) {
    let mut clients = Clients::default();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let gates = gates.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(&request, &gates)))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(stream), service);
        clients.serve(PATIENCE, connection).await;
    }
}

fn respond<B>(request: &Request<B>, gates: &Gates) -> Response<Full<Bytes>> {
    let response = match request.uri().path() {
        "/metrics" => Response::builder()
            .header(header::CONTENT_TYPE, metrics::CONTENT_TYPE)
            .body(metrics::render(gates.lock().unwrap().snapshot()).into()),
        _ => Response::builder()
            .status(StatusCode::NOT_FOUND)
            .body("The metrics are at /metrics.\n".into()),
    };
    response.expect("the status and the header are valid")
}
