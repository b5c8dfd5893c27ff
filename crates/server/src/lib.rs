//! Serves sandboxes over HTTP and MCP.
