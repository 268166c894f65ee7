//! The tests of the provider's logs and tracepoints are in `tests/` and `c/`.
