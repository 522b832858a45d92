//! Bounds the clients of the control socket and of `/metrics`.

use std::{collections::VecDeque, time::Duration};

use tokio::{task::JoinHandle, time::timeout};

const MAX_CLIENTS: usize = 64;

/// When there are too many the oldest is dropped, so silent ones cannot keep others out.
#[derive(Default)]
pub struct Clients(VecDeque<JoinHandle<()>>);

impl Clients {
    pub async fn serve(&mut self, patience: Duration, client: impl Future + Send + 'static) {
        self.0.retain(|task| !task.is_finished());
        if self.0.len() == MAX_CLIENTS
            && let Some(oldest) = self.0.pop_front()
        {
            oldest.abort();
        }
        self.0.push_back(tokio::spawn(async move { drop(timeout(patience, client).await) }));
        // It gets its turn before a crowd behind it can push it out.
        tokio::task::yield_now().await;
    }
}
