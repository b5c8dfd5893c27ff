//! What each coding agent needs.

use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum Agent {
    #[value(alias = "claude-code")]
    Claude,
    Codex,
    #[value(alias = "gemini-cli")]
    Gemini,
    Aider,
}

#[derive(Clone, Copy)]
pub struct Needs {
    /// Host rules, and the reason that is written beside them.
    pub hosts: &'static [(&'static [&'static str], &'static str)],
    /// The variables that may hold its credential, and where each goes.
    pub keys: &'static [(&'static str, &'static str)],
    /// Variables that stop its optional traffic.
    pub quiet: &'static [(&'static str, &'static str)],
    /// How to start it.
    pub note: &'static str,
}

impl Agent {
    pub fn needs(self) -> Needs {
        match self {
            Self::Claude => Needs {
                hosts: &[
                    (&["@anthropic"], "the model"),
                    (&["platform.claude.com:443", "claude.ai:443"], "signing in"),
                ],
                keys: &[
                    ("ANTHROPIC_API_KEY", "@anthropic"),
                    ("CLAUDE_CODE_OAUTH_TOKEN", "@anthropic"),
                ],
                quiet: &[("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")],
                note: "Start it with `bulkhead run -- claude`. The home is empty on each run, so\n\
                       for a subscription export the token from `claude setup-token`.",
            },
            Self::Codex => Needs {
                hosts: &[
                    (&["@openai"], "the model"),
                    (&["auth.openai.com:443", "chatgpt.com:443"], "only for a ChatGPT account"),
                ],
                keys: &[("OPENAI_API_KEY", "@openai"), ("CODEX_API_KEY", "@openai")],
                quiet: &[],
                note: "Start it with `bulkhead run -- codex --sandbox danger-full-access`. That\n\
                       turns off Codex's own sandbox, which needs calls that this one refuses.",
            },
            Self::Gemini => Needs {
                hosts: &[(&["@gemini"], "the model")],
                keys: &[("GEMINI_API_KEY", "@gemini")],
                quiet: &[],
                note: "Start it with `bulkhead run -- gemini`. A Google account, in place of a\n\
                       key, also needs cloudcode-pa.googleapis.com and oauth2.googleapis.com.",
            },
            Self::Aider => Needs {
                hosts: &[(
                    &["@anthropic", "@openai", "@gemini", "@openrouter"],
                    "keep the ones you use",
                )],
                keys: &[
                    ("ANTHROPIC_API_KEY", "@anthropic"),
                    ("OPENAI_API_KEY", "@openai"),
                    ("GEMINI_API_KEY", "@gemini"),
                    ("OPENROUTER_API_KEY", "@openrouter"),
                ],
                quiet: &[
                    ("AIDER_ANALYTICS", "false"),
                    ("AIDER_CHECK_UPDATE", "false"),
                    ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
                ],
                note: "Start it with `bulkhead run -- aider`.",
            },
        }
    }
}
