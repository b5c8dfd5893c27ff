//! Turns a policy file, flags and host facts into a plan.
