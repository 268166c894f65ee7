// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `libefa-run`: what it gives a job, and what it leaves alone. The other files try it as one more way to load.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output};

use anyhow::Result;
use testbed::{CProgram, CommandExt, RdmaCore, artefacts, debian, describe, or_skip};

use crate::host::Setup::{Installed, Launched, Stock};
use crate::host::{Host, Printed, beside_launcher, client, served_by};

fn libefa_run(words: &[&str]) -> Result<Command> {
    let mut command = Command::new(artefacts::libefa_run()?);
    command.args(words).env_remove("LD_LIBRARY_PATH").env_remove("LIBEFA_DISABLE");
    Ok(command)
}

#[track_caller]
fn assert_fails(output: Output, status: i32, text: &str) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && said.contains(text), "{}", describe(&output));
    assert!(output.stdout.is_empty(), "{}", describe(&output));
}

/// The client has a `DT_RPATH`, as all of a conda environment has. Release 56, the host's, has no counters.
#[test]
fn a_library_of_another_prefix_keeps_its_libibverbs_and_gets_our_provider() -> Result<()> {
    let rdma = RdmaCore::latest()?;
    let client = CProgram::new("client.so").harness().source("crates/tests/loading/c/client.c").flag("-O0");
    let client = client.flag("-fPIC").library("-shared").library("-ldl").build(&rdma)?;
    for (setup, disable) in [(Stock, "0"), (Launched, "0"), (Launched, "1")] {
        let host = Host::new(56, "34", setup)?.env("LIBEFA_DISABLE", disable);
        let provider = if (setup, disable) == (Launched, "0") { host.ours.clone() } else { rdma.stock_provider()? };
        assert_eq!(host.load(&[("exercise", &client)])?, Printed::only(&[served_by(&provider)]));
    }
    Ok(())
}

#[test]
fn a_process_that_never_uses_efa_gains_one_library_and_needs_no_libibverbs() -> Result<()> {
    let broken = tempfile::tempdir()?;
    fs::write(broken.path().join("libibverbs.so.1"), "")?;
    let mapped = |option| -> Result<BTreeSet<String>> {
        let output = libefa_run(&[option, "cat", "/proc/self/maps"])?.env("LD_LIBRARY_PATH", broken.path()).output()?;
        assert!(output.status.success() && output.stderr.is_empty(), "{}", describe(&output));
        Ok(String::from_utf8(output.stdout)?.lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect())
    };
    // Before glibc 2.34, `dlopen` had a library of its own.
    let gained: Vec<_> =
        (&mapped("--")? - &mapped("--stock")?).into_iter().filter(|it| !it.contains("/libdl")).collect();
    assert_eq!(gained, [beside_launcher("libefa_run.so")?.to_string_lossy()]);
    Ok(())
}

#[test]
fn a_wheel_that_bundles_both_libraries_needs_no_libibverbs_of_the_hosts() -> Result<()> {
    for setup in [Stock, Launched] {
        let host = Host::new(65, "65", setup)?;
        let bundle = host.bundle(65)?;
        fs::write(host.rdma.libibverbs()?, "")?;
        let printed = host.load(&[("local", &bundle.stock), ("exercise", &bundle.own_client)])?;
        assert_eq!(printed, Printed::only(&[served_by(&bundle.stock)]));
    }
    Ok(())
}

#[test]
fn the_stock_option_undoes_an_installation_and_an_outer_run() -> Result<()> {
    for host in [Host::new(65, "65", Installed)?, Host::new(65, "65", Stock)?.launch("--require")?] {
        let host = host.launch("--stock")?;
        assert_eq!(host.run_linked()?, Printed::only(&[served_by(&host.stock)]));
    }
    Ok(())
}

#[test]
fn require_passes_our_provider_and_another_vendors() -> Result<()> {
    let (rdma, host) = (RdmaCore::latest()?, Host::new(65, "65", Stock)?.launch("--require")?);
    let other = CProgram::new("other.so").standalone().source("crates/tests/loading/c/other_vendor.c").flag("-fPIC");
    let other = other.library("-shared").library(rdma.libibverbs()?).build(&rdma)?;
    let printed = host.load(&[("exercise", &other), ("exercise", &client()?)])?;
    assert_eq!(printed, Printed::only(&["started".into(), served_by(&host.ours)]));
    Ok(())
}

#[test]
fn require_ends_a_process_that_would_get_an_efa_from_any_other() -> Result<()> {
    let required = |abi| Host::new(65, abi, Stock)?.launch("--require");
    let exercise = [("exercise", &*client()?)];
    assert_fails(required("66")?.try_load(&exercise)?, 125, "the unknown ABI IBVERBS_PRIVATE_66");
    assert_fails(required("65")?.env("LIBEFA_DISABLE", "1").try_load(&exercise)?, 125, ": LIBEFA_DISABLE is set");

    // An inner run without the option does not lift it.
    let host = required("65")?.launch("--")?;
    let bundle = host.bundle(56)?;
    for (stock, libibverbs) in [(&host.stock, Path::new("libibverbs.so.1")), (&bundle.stock, &bundle.libibverbs)] {
        let said = format!("would get an EFA from {}", stock.display());
        assert_fails(host.try_load(&[("local", stock), ("list", libibverbs)])?, 125, &said);
    }
    Ok(())
}

/// Only the distribution has static libraries.
#[test]
fn require_ends_a_program_that_has_rdma_core_linked_into_it() -> Result<()> {
    const SOURCE: &str = "#include <infiniband/verbs.h>
        int main(void) { return !ibv_open_device(*ibv_get_device_list(0)); }\n";
    let found = debian::ensure(&["libnl-3-dev", "libnl-route-3-dev"]).and_then(|()| RdmaCore::system());
    let Some(rdma) = or_skip("a static libibverbs", found)? else { return Ok(()) };
    let program = CProgram::new("own-verbs").standalone().source(artefacts::generated_file("own.c", SOURCE)?);
    let program = program.flag("-DRDMA_STATIC_PROVIDERS=efa").library(format!("-L{}", rdma.lib_dir.display()));
    let libraries = ["-l:libefa.a", "-l:libibverbs.a", "-l:libnl-route-3.a", "-l:libnl-3.a"];
    let program = libraries.iter().fold(program, CProgram::library).build(&rdma)?;
    let host = Host::new(65, "65", Launched)?;
    host.command(&program)?.run()?;
    assert_fails(host.launch("--require")?.command(&program)?.output()?, 125, "linked statically");
    Ok(())
}

#[test]
fn the_command_takes_the_launchers_place() -> Result<()> {
    assert_eq!(libefa_run(&["sh", "-c", "exit 7"])?.status()?.code(), Some(7));
    assert_eq!(libefa_run(&["sh", "-c", "kill -PIPE $$"])?.status()?.signal(), Some(libc::SIGPIPE));
    assert_eq!(libefa_run(&["printf", "[%s]", "--stock", "a b", ""])?.stdout_text()?, "[--stock][a b][]");

    // It has the same process id, and inherits what its caller ignores and has closed.
    let show = r#"echo $$; grep -E '^Sig(Ign|Blk)' /proc/self/status; test -e /proc/$$/fd/0 || echo closed"#;
    let script = r#"trap '' PIPE; exec <&-; eval "$1"; exec "$0" sh -c "$1""#;
    let text = Command::new("sh").args(["-c", script]).arg(artefacts::libefa_run()?).arg(show).stdout_text()?;
    let (before, after) = text.split_at(text.len() / 2);
    assert!(before == after && after.ends_with("closed\n"), "{text}");
    Ok(())
}

#[test]
fn the_callers_own_lists_are_kept() -> Result<()> {
    let mut command =
        libefa_run(&["sh", "-c", r#"echo "${LD_PRELOAD#*/libefa_run.so} ${RDMAV_DRIVERS#*/libefa-rs}""#])?;
    command.env("LD_PRELOAD", "libm.so.6 libdl.so.2").env("IBV_DRIVERS", "rxe;siw");
    assert_eq!(command.stdout_text()?, ":libm.so.6:libdl.so.2 :rxe;siw\n");
    Ok(())
}

#[test]
fn a_program_with_address_sanitizer_starts() -> Result<()> {
    let source = artefacts::generated_file("empty.c", "int main(void) { return 0; }\n")?;
    let program = CProgram::new("sanitized").standalone().source(source).flag("-fsanitize=address");
    let mut command = libefa_run(&[])?;
    command.arg(program.build(&RdmaCore::latest()?)?).env("ASAN_OPTIONS", "detect_leaks=0").run()
}

#[test]
fn its_own_failures_are_told_from_the_commands() -> Result<()> {
    for (words, status, text) in [
        (&[][..], 125, "no command"),
        (&["--stok\x1b", "true"], 125, r#"unknown option "--stok\u{1b}""#),
        (&["--stock", "--require", "true"], 125, "forbids"),
        (&["/dev/null"], 126, "cannot run"),
        (&["/no/such/program"], 127, "cannot run"),
    ] {
        assert_fails(libefa_run(words)?.output()?, status, text);
    }
    Ok(())
}

#[test]
fn its_links_go_where_no_other_user_can_change_them() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let [cache, temporary] = ["cache", "tmp"].map(|name| scratch.path().join(name));
    fs::create_dir(&temporary)?;
    let folder_for = |cache: &Path| -> Result<_> {
        let mut command = libefa_run(&["printenv", "LD_PRELOAD"])?;
        let preload = command.env("XDG_CACHE_HOME", cache).env("TMPDIR", &temporary).stdout_text()?;
        Ok(Path::new(&preload).parent().unwrap().to_owned())
    };
    let folder = folder_for(&cache)?;
    assert!(folder.starts_with(&cache));
    for unusable in [&scratch.path().join("a b"), Path::new("relative"), &scratch.path().join("no/home")] {
        assert!(folder_for(unusable)?.starts_with(&temporary));
    }

    for open in [&folder, &cache] {
        fs::set_permissions(open, Permissions::from_mode(0o777))?;
        assert!(folder_for(&cache)?.starts_with(&temporary));
        fs::set_permissions(open, Permissions::from_mode(0o755))?;
    }
    assert_eq!(folder_for(&cache)?, folder);
    fs::remove_file(folder.join("provider.so"))?;
    symlink("/dev/null", folder.join("provider.so"))?;
    assert!(folder_for(&cache)?.starts_with(&temporary));
    Ok(())
}
