//! Browsers, through the real binary, real engines, and real Playwright and Puppeteer.

mod channels;
mod clients;
mod engines;
mod identity;
mod pages;
#[path = "../support/mod.rs"]
mod support;
mod tools;
mod web;
