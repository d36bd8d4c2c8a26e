//! The program that `after` is compared with.

mod three;

fn main() {
    three::run(100);
}
