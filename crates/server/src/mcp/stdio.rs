//! One client, on standard input and output.

use std::io;
use std::sync::Arc;

use bulkhead_tools::Error;
use bulkhead_tools::toolbox::{Answer, Cancel, Spec, Toolbox};
use rmcp::service::ServerInitializeError;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, ServiceExt};
use serde_json::Value;
use tokio::task::spawn_blocking;

use super::{Handler, MAX_MESSAGE, Request, Tools};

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
    fn list(&self, _: &Request) -> Result<Vec<Spec>, ErrorData> {
        Ok(Toolbox::list(self))
    }

    async fn call(&self, name: String, input: Value, _: &Request) -> Result<Answer, ErrorData> {
        let (toolbox, cancel) = (self.clone(), Cancel::new());
        let _guard = cancel.on_drop();
        match spawn_blocking(move || Toolbox::call(&toolbox, &name, input, &cancel)).await {
            Ok(Err(error @ Error::NoSuchTool(_))) => {
                Err(ErrorData::invalid_params(error.to_string(), None))
            }
            Ok(answer) => Ok(answer.unwrap_or_else(|error| Answer::error(error.to_string()))),
            Err(cause) => Err(ErrorData::internal_error(cause.to_string(), None)),
        }
    }
}
