//! Exports the demo's functions from a Windows build, because `cargo install` leaves the PDB behind.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|environment| environment == "msvc") {
        for name in ["demo_divide", "demo_hash", "demo_shuffle"] {
            println!("cargo::rustc-link-arg-bins=/EXPORT:{name}");
        }
    }
}
