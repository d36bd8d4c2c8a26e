//! Runs the real `ripprof` on real programs whose answer is known. The same tests run in the Linux
//! and in the Windows build. Those that need other tools or outside files are ignored by default.

mod common;
mod doctor;
mod etl;
#[cfg(target_os = "linux")]
mod faults;
#[cfg(target_os = "linux")]
mod linux;
mod output;
mod record;
mod server;
mod stacks;
mod symbols;
#[cfg(target_os = "linux")]
mod wine;
