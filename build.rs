fn main() {
    // Both builds carry one soname, so a library that needs libcudashare.so and is loaded after
    // `import cudashare` binds to Python's copy. Our threads and handlers outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcudashare.so");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rustc-env=TARGET={}", std::env::var("TARGET").expect("cargo sets it"));
    println!("cargo::rerun-if-changed=build.rs");
}
