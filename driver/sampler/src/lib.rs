//! The part of `ripprof.sys` that needs no kernel, and so is tested on any host: finding and
//! programming a counter, the rings, and what an interrupt does.

#![no_std]
#![forbid(unsafe_code)]

pub mod cpu;
pub mod pmu;
pub mod ring;
#[path = "../../../src/source/driver/wire.rs"]
pub mod wire;

/// The CPU that the caller runs on, and stays on.
pub trait Hardware {
    /// EAX, EBX, ECX and EDX, for subleaf 0.
    fn cpuid(&self, leaf: u32) -> [u32; 4];
    fn read(&self, register: Msr) -> u64;
    fn write(&self, register: Msr, value: u64);
    /// Sets or clears the mask bit of the local APIC's counter entry, and nothing else.
    fn set_masked(&self, is_masked: bool);
}

/// A model-specific register that CPUID has vouched for. Touching any other would fault, so only
/// [`pmu::Counter::find`] makes these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Msr(u32);

impl Msr {
    pub fn number(self) -> u32 {
        self.0
    }
}
