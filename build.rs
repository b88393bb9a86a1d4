//! Names the shared library and, for the `tch` feature, compiles the glue and the shim.

fn main() {
    // Both builds carry one soname, so a library that needs libcudashare.so and is loaded after
    // `import cudashare` binds to Python's copy. Our threads and handlers outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcudashare.so");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rustc-env=TARGET={}", std::env::var("TARGET").expect("cargo sets it"));
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "tch")]
    compile_for_tch();
}

#[cfg(feature = "tch")]
fn compile_for_tch() {
    use std::env::var;
    use std::path::PathBuf;

    // torch-sys says nothing under its feature `doc-only`, and then nothing is linked.
    let Ok(libraries) = var("DEP_TCH_LIBTORCH_LIB") else { return };
    let root = var("LIBTORCH_INCLUDE").map_or(PathBuf::from(&libraries).join(".."), PathBuf::from);
    let abi = var("LIBTORCH_CXX11_ABI").unwrap_or("1".into());
    cxx_build::bridge("src/api/tch.rs")
        .file("cpp/shim/shim.cpp")
        .std("c++17")
        .debug(false)
        .define("_GLIBCXX_USE_CXX11_ABI", &*abi)
        .flag(format!("-isystem{}", root.join("include").display()))
        .compile("cudashare-tch");
    // For this package's own examples and tests. No symbol of libtorch_cuda.so is named, so the
    // linker would otherwise leave it out.
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libraries},--no-as-needed,-ltorch");
    for path in ["src/api/tch.rs", "cpp/shim", "cpp/tch"] {
        println!("cargo::rerun-if-changed={path}");
    }
    for name in ["LIBTORCH_INCLUDE", "LIBTORCH_CXX11_ABI"] {
        println!("cargo::rerun-if-env-changed={name}");
    }
}
