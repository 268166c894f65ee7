// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The two commands as their users run them: `cargo xtask vm`, and `efa-sim pci` by itself.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use testbed::{Provider, RdmaCore, artefacts, cargo, describe, root};
use tests::trial;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("command::a_guest_is_like_a_shell_on_the_host".into(), a_guest_is_like_a_shell_on_the_host),
        trial("command::sockets_come_and_go".into(), sockets_come_and_go),
        trial("command::bad_options_are_refused".into(), bad_options_are_refused),
    ]
}

fn a_guest_is_like_a_shell_on_the_host() -> Result<()> {
    let script = r#"pwd; echo "$1" "$GREETING"; cat; ls /sys/class/net; uname -r | cut -c 1-4
        touch Cargo.toml 2> /dev/null || echo read-only
        LD_DEBUG=libs ibv_devinfo 2>&1 | sed -n 's/.*calling init: \(.*libefa\.so.*\)/\1/p; s/.*vendor_part_id:\s*//p'
        echo to stderr >&2; kill -TERM $$"#;
    let mut child = cargo()
        .args(["xtask", "vm", "--no-kvm", "--kernel=old", "--provider=stock", "--profile=efa0"])
        .args(["--", "sh", "-c", script, "sh", "two  spaces"])
        .current_dir(root().join("crates/tests"))
        .env("GREETING", "hello")
        // These keep it from building the release again, beside the other tests.
        .envs([("LIBEFA_SIM", artefacts::efa_sim()?), ("LIBEFA_PROVIDER", artefacts::provider()?)])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    child.stdin.take().context("no pipe")?.write_all(b"from stdin\n")?;
    let output = child.wait_with_output()?;
    let (folder, stock) = (root().join("crates/tests").canonicalize()?, Provider::Stock.path(&RdmaCore::latest()?)?);
    let (folder, stock, part) = (folder.display(), stock.display(), 0xefa0);
    let expected = format!("{folder}\ntwo  spaces hello\nfrom stdin\nlo\n6.1.\nread-only\n{stock}\n{part}\n");
    let streams_are_right = output.stdout == expected.as_bytes() && output.stderr.ends_with(b"to stderr\n");
    ensure!(streams_are_right && output.status.code() == Some(128 + libc::SIGTERM), "{}", describe(&output));
    Ok(())
}

fn efa_sim_pci(arguments: &str) -> Result<Command> {
    let mut command = Command::new(artefacts::efa_sim()?);
    command.arg("pci").args(arguments.split(' '));
    Ok(command)
}

fn sockets_come_and_go() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut child = efa_sim_pci("--socket efa --devices 2")?.current_dir(&folder).stdout(Stdio::piped()).spawn()?;
    let lines =
        BufReader::new(child.stdout.take().context("no pipe")?).lines().take(3).collect::<Result<Vec<_>, _>>()?;
    for name in lines.iter().take(2) {
        // One guest's leaving does not end the wait for the other.
        drop(UnixStream::connect(folder.path().join(name))?);
    }
    ensure!(child.wait()?.success() && lines == ["efa.0", "efa.1", ""], "it printed {lines:?}");
    ensure!(folder.path().read_dir()?.next().is_none(), "a socket was left behind");
    Ok(())
}

fn bad_options_are_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("taken.1"), "precious")?;
    for (arguments, message) in [
        ("--socket taken --devices 2", "cannot listen at taken.1"),
        ("--socket nowhere/efa", "cannot listen at nowhere/efa"),
        ("--socket efa --fault command:errno=EPERM", "only with ENOMEM, EOPNOTSUPP or EINVAL"),
        ("--socket efa --fault command:name=query-port", "create-qp"),
        ("--socket efa --admin-api 1", "0.3"),
    ] {
        let output = efa_sim_pci(arguments)?.current_dir(&folder).output()?;
        let says_why = String::from_utf8_lossy(&output.stderr).contains(message);
        ensure!(output.status.code() == Some(125) && says_why, "{arguments}: {}", describe(&output));
    }
    let is_intact = std::fs::read(folder.path().join("taken.1"))? == b"precious";
    ensure!(is_intact && folder.path().read_dir()?.count() == 1, "the folder was changed");
    Ok(())
}
