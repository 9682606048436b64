//! The `async-ccl` program.

fn main() {}
