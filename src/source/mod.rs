//! The sources. Each turns one mechanism into events, and states what it can do.

#[cfg(target_os = "linux")]
mod perf;
mod suspend;

use anyhow::{Result, bail};

use crate::event::{Info, Sink};
use crate::os::Target;

/// What a source is asked for.
#[derive(Clone, Debug)]
pub struct Settings {
    /// CPU time between two samples.
    pub interval_ns: u64,
    /// A hardware event to sample on, instead of a timer.
    pub event: Option<String>,
    pub stacks: bool,
    /// How much of a stack to copy, where the user has said.
    pub stack_bytes: Option<u32>,
    /// The reading of `os::now` from which times count.
    pub origin: u64,
}

/// A source that is sampling. Dropping it undoes whatever it changed.
pub trait Source {
    /// Its name, its true interval and its abilities.
    fn info(&self) -> Info;

    /// Passes on what happens until `os::now` reaches `until`, or the target ends.
    fn collect(&mut self, target: &Target, until: u64, sink: &mut dyn Sink) -> Result<()>;

    /// What to try if it delivers nothing.
    fn silence_cure(&self) -> &'static str {
        "`ripprof doctor` shows which sources work"
    }

    /// Stops sampling, and passes on what is still under way.
    fn stop(&mut self, sink: &mut dyn Sink) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    /// The first that works of etw and suspend on Windows, perf and suspend on Linux
    Auto,
    /// The Windows kernel's profile interrupt, through a system logger; needs elevation
    Etw,
    /// The same interrupt, counted into profile objects; no threads, times or stacks
    NtProfile,
    /// Each CPU's counter interrupt, in ripprof.sys; no stacks
    Driver,
    /// Linux perf events
    Perf,
    /// Stops running threads to read their registers; needs no rights
    Suspend,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Etw => "etw",
            Self::NtProfile => "nt-profile",
            Self::Driver => "driver",
            Self::Perf => "perf",
            Self::Suspend => "suspend",
        }
    }

    /// The sources to try for this choice, in order.
    pub fn candidates(self, stacks: bool) -> Vec<Self> {
        match self {
            Self::Auto if cfg!(target_os = "linux") => vec![Self::Perf, Self::Suspend],
            Self::Auto if stacks => vec![Self::Etw, Self::Suspend],
            Self::Auto => vec![Self::Etw, Self::NtProfile, Self::Suspend],
            named => vec![named],
        }
    }

    /// Starts sampling `target`. An error names the cause and the cure.
    pub fn start(self, settings: &Settings, target: &Target, sink: &mut dyn Sink) -> Result<Box<dyn Source>> {
        Ok(match self {
            #[cfg(target_os = "linux")]
            Self::Perf => Box::new(perf::Perf::start(settings, target, sink)?),
            Self::Suspend => Box::new(suspend::Suspend::start(settings, target)?),
            _ => bail!(
                "it exists only on {}; use --source auto",
                if cfg!(windows) { "Linux" } else { "Windows" }
            ),
        })
    }
}
