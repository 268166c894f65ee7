// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A user's crate outside the checkout, made of the files that `docs/rust.md` shows, the two examples and the misuses.

use std::process::Command;
use std::{env, fs, iter};

use anyhow::{Context, Result, ensure};
use testbed::{CommandExt, Provider, RdmaCore, Sim, artefacts, cargo, root};

pub fn run(rdma: &RdmaCore) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (clone, user) = (scratch.path().join("libefa-rs.git"), scratch.path().join("user"));
    // The repository is made of the files as they are now, committed or not.
    let git = |words: &[&str]| {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]).args(words);
        git.env("GIT_DIR", &clone).env("GIT_WORK_TREE", root()).current_dir(root()).stdout_text()
    };
    git(&["init", "--quiet"])
        .and_then(|_| git(&["add", "."]))
        .and_then(|_| git(&["commit", "--quiet", "-m", "All"]))?;

    let page = fs::read_to_string(root().join("docs/rust.md"))?;
    for block in page.split("```").skip(1).step_by(2) {
        let name =
            block.lines().nth(1).and_then(|line| line.split(' ').nth(1)).context("a block that names no file")?;
        let head = if name == "Cargo.toml" { "[package]\nname = \"user\"\nedition = \"2021\"\n" } else { "" };
        let (_language, text) = block.split_once('\n').context("an empty block")?;
        fs::create_dir_all(user.join(name).parent().context("no folder")?)?;
        fs::write(user.join(name), head.to_owned() + &text.replace("/path/to/libefa-rs", &clone.to_string_lossy()))?;
    }
    Command::new("cp").arg("-r").arg(root().join("crates/efa-rs/examples")).arg(&user).run()?;
    fs::create_dir(user.join("src"))?;
    let misuses = fs::read_to_string(root().join("crates/efa-rs/src/misuse.rs"))?;
    fs::write(user.join("src/lib.rs"), &misuses)?;

    let (sim, path) = (artefacts::efa_sim()?, env::var_os("PATH").unwrap_or_default());
    let path = env::join_paths(iter::once(sim.with_file_name("")).chain(env::split_paths(&path)))?;
    let mut test = cargo();
    test.arg("test")
        .current_dir(&user)
        .env("CARGO_TARGET_DIR", user.join("target"))
        .env("CARGO_PROFILE_DEV_DEBUG", "0");
    // Otherwise a stable rustdoc takes any error for the one that a `compile_fail` block names.
    test.env("RUSTC_BOOTSTRAP", "1");
    let output = test.env("PATH", path).env("LD_LIBRARY_PATH", &rdma.lib_dir).stdout_text()?;
    ensure!(output.contains("ok. 1 passed"), "{output}");
    ensure!(output.matches("compile fail ... ok").count() == misuses.matches("```compile_fail,E").count(), "{output}");

    for provider in Provider::BOTH {
        let example = |name: &str, options: &str, arguments: &[&str]| {
            let sim = options.split(' ').fold(Sim::new(rdma, provider).option("--strict"), Sim::option);
            let mut command = sim.command(user.join("target/debug/examples").join(name))?;
            command.args(arguments).env("LD_LIBRARY_PATH", &rdma.lib_dir).stdout_text()
        };
        for (profile, checks) in [("--profile=efa0", 2), ("--profile=efa1", 3), ("--profile=full", 3)] {
            let output = example("loopback", profile, &[])?;
            ensure!(output.matches("bytes checked").count() == checks, "{profile}: {output}");
        }
        let output = example("blocks", "--instance=p5.48xlarge --profile=full --devices=1 --hosts=a,b", &["b"])?;
        ensure!(output == "b has checked 512 blocks of 4096 bytes\n", "{output}");
    }
    Ok(())
}
