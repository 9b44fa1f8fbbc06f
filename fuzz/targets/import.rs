#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    commtrace_fuzz::import(bytes);
});
