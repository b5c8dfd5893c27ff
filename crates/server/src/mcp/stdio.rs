//! One client, on standard input and output.

use std::io;
use std::sync::Arc;

use bulkhead_tools::toolbox::{Answer, Cancel, Spec, Toolbox};
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use rmcp::transport::async_rw::AsyncRwTransport;
use serde_json::Value;

use super::{Handler, MAX_MESSAGE, Tools};
use crate::error::Result;
use crate::manager::blocking;

/// Serves `toolbox` until the client closes standard input.
pub fn serve_stdio(toolbox: Toolbox) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let pipes = AsyncRwTransport::new_server(tokio::io::stdin(), tokio::io::stdout());
        match Handler(Arc::new(toolbox)).serve(pipes.with_max_line_length(MAX_MESSAGE)).await {
            Ok(service) => service.waiting().await.map(drop).map_err(io::Error::other),
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(error) => Err(io::Error::other(error)),
        }
    });
    // A read of standard input cannot be cancelled.
    runtime.shutdown_background();
    served
}

impl Tools for Arc<Toolbox> {
    fn list(&self) -> Vec<Spec> {
        Toolbox::list(self)
    }

    async fn call(&self, name: &'static str, input: Value) -> Result<Answer> {
        let (toolbox, cancel) = (self.clone(), Cancel::new());
        let _guard = cancel.on_drop();
        blocking(move || Ok(Toolbox::call(&toolbox, name, input, &cancel)?)).await
    }
}
