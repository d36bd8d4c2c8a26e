//! The `.rip` file. `docs/format.md` specifies it.

mod chunk;
mod columns;
mod reader;
mod symbols;
#[cfg(test)]
mod tests;
mod writer;

pub use reader::{NO_END, read};
pub use writer::Writer;

/// The line ends and the high bit show a transfer that took the file for text.
const MAGIC: [u8; 8] = *b"\x89RIP\r\n\x1a\n";
const VERSION: u32 = 1;

/// Whether a file that starts so is a recording. Its first chunk vouches for a damaged header.
pub fn recognise(start: &[u8]) -> bool {
    start.starts_with(&MAGIC) || start.get(MAGIC.len() + 4..).is_some_and(chunk::starts)
}
