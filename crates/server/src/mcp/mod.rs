//! A sandbox's tools over the Model Context Protocol.

mod http;
mod session;
mod stdio;

use std::borrow::Cow;

use bulkhead_tools::toolbox::{self, Answer, Content, Spec};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ProtocolVersion, ServerCapabilities, ServerConfig,
    Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::Value;

pub(crate) use self::http::routes;
pub use self::stdio::serve_stdio;
use crate::error::{Result, quoted};

/// The most in one message: a file of 16 MiB, in base64 with line ends.
const MAX_MESSAGE: usize = 24 << 20;
const INSTRUCTIONS: &str = "These tools work in one Linux sandbox, and share its files. It reaches \
    only the folders and hosts that its owner has granted, so ask the user if you need more.";

type Request = RequestContext<RoleServer>;

/// Where a transport's calls go.
trait Tools: Send + Sync + 'static {
    /// The newest version of the protocol that it serves.
    const NEWEST: ProtocolVersion = ProtocolVersion::LATEST;

    fn list(&self) -> Vec<Spec>;

    /// Dropping the future cancels the call.
    fn call(&self, name: &'static str, input: Value)
    -> impl Future<Output = Result<Answer>> + Send;
}

struct Handler<T>(T);

impl<T: Tools> ServerHandler for Handler<T> {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("bulkhead", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        ProtocolVersion::known_up_to(&T::NEWEST).into()
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: Request,
    ) -> Result<ListToolsResult, ErrorData> {
        let tool = |spec: Spec| {
            Tool::new(
                spec.name,
                spec.description,
                spec.schema.as_object().cloned().unwrap_or_default(),
            )
        };
        Ok(ListToolsResult::with_all_items(self.0.list().into_iter().map(tool).collect()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        request: Request,
    ) -> Result<CallToolResponse, ErrorData> {
        let unknown =
            || ErrorData::invalid_params(format!("there is no tool {}", quoted(&call.name)), None);
        let (name, _) = toolbox::named(&call.name).ok_or_else(unknown)?;
        let answer = self.0.call(name, call.arguments.unwrap_or_default().into());
        // A refusal is a result, so that the model hears its reason.
        let answer = match request.ct.run_until_cancelled(answer).await {
            Some(answer) => answer.unwrap_or_else(|error| Answer::error(error.message)),
            None => Answer::error("the call was cancelled"),
        };
        let block = |part| match part {
            Content::Text(text) => ContentBlock::text(text),
            Content::Image { media_type, data } => ContentBlock::image(data, media_type),
        };
        let mut result = CallToolResult::success(answer.content.into_iter().map(block).collect());
        result.is_error = Some(answer.is_error);
        Ok(result.into())
    }
}
