// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `serve`, `run --join` and `ctl` as commands. What the programs on the hosts see is in c/cluster.c.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;
use testbed::{CProgram, CommandExt, artefacts, describe, root, time_limited};

use crate::support::{LIMIT, assert_fails, efa_sim, start_until, terminate, with_cases};

/// A running `efa-sim serve`, which is killed if a test fails.
struct Cluster {
    server: Child,
    folder: PathBuf,
    _parent: Option<TempDir>,
}

impl Cluster {
    fn start(options: &[&str]) -> Result<Self> {
        // The path is too long for a socket's address, and has a space.
        let parent = tempfile::Builder::new().prefix(&"long name ".repeat(12)).tempdir()?;
        let mut cluster = Self::start_in(&parent.path().join("cluster"), options)?;
        cluster._parent = Some(parent);
        Ok(cluster)
    }

    fn start_in(folder: &Path, options: &[&str]) -> Result<Self> {
        let mut command = Command::new(artefacts::efa_sim()?);
        let server = start_until(command.arg("serve").arg(folder).args(options), "ready")?;
        Ok(Self { server, folder: folder.to_owned(), _parent: None })
    }

    fn ctl(&self, words: &str) -> Result<Command> {
        let mut command = efa_sim(&["ctl"])?;
        command.arg(&self.folder).args(words.split(' '));
        Ok(command)
    }

    /// `efa-sim run` on a host. Add options and the command.
    fn join(&self, host: &str) -> Result<Command> {
        let mut command = efa_sim(&["run", "--host", host, "--join"])?;
        command.arg(&self.folder);
        Ok(command)
    }

    fn stats(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.ctl("stats")?.stdout_text()?)?)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

/// Waits until every process that has the child's standard output has ended.
fn wait_for_all(child: &mut Child) -> Result<std::process::ExitStatus> {
    child.stdout.take().context("no output")?.read_to_end(&mut Vec::new())?;
    Ok(child.wait()?)
}

#[test]
fn each_host_has_its_own_nics_under_the_same_names() -> Result<()> {
    let mut cluster = Cluster::start(&["--hosts=a,b", "--devices=2"])?;
    assert_eq!(fs::metadata(&cluster.folder)?.permissions().mode() & 0o777, 0o700);
    let script = "echo $EFA_SIM_HOST; cd /sys/class/infiniband; echo *; cat */ports/1/gids/0";
    let mut gids = Vec::new();
    for host in ["a", "b"] {
        let text = cluster.join(host)?.args(["sh", "-c", script]).stdout_text()?;
        let lines: Vec<_> = text.lines().map(str::to_owned).collect();
        assert_eq!(lines[..2], [host, "rdmap79s0 rdmap80s0"]);
        gids.extend_from_slice(&lines[2..]);
    }
    gids.sort();
    gids.dedup();
    assert_eq!(gids.len(), 4);
    assert_eq!(cluster.join("a")?.args(["sh", "-c", "exit 42"]).status()?.code(), Some(42));

    cluster.ctl("stop")?.run()?;
    assert!(!cluster.folder.exists());
    assert!(cluster.server.wait()?.success());
    Ok(())
}

#[test]
fn statistics_come_while_it_runs() -> Result<()> {
    with_cases(|rdma, program| {
        let cluster = Cluster::start(&["--hosts=a,b"])?;
        let on = |host, case| -> Result<Command> {
            let mut command = cluster.join(host)?;
            command.env("EFA_TEST_PROVIDER", rdma.stock_provider()?).arg(&program).arg(case);
            Ok(command)
        };
        on("b", "traffic::sample")?.run()?;
        let mut polling = start_until(&mut on("a", "process::polling")?, "polling")?;
        let stats = cluster.stats()?;
        let hosts =
            |list: &str| -> Vec<_> { stats[list].as_array().into_iter().flatten().map(|item| &item["host"]).collect() };
        assert_eq!(hosts("processes"), ["b", "a"]);
        assert_eq!(hosts("qps").iter().filter(|host| **host == "a").count(), 1);
        assert_eq!(hosts("nics"), ["a", "b"]);
        assert_eq!([0, 1].map(|nic| &stats["nics"][nic]["counters"]["send_bytes"]), [0, 300]);

        cluster.ctl("kill-host a")?.run()?;
        assert_eq!(wait_for_all(&mut polling)?.signal(), Some(9));
        assert_eq!(
            [0, 1].map(|nic| cluster.stats().map(|stats| stats["nics"][nic]["state"].clone()).ok()),
            [Some(json!("off")), Some(json!("up"))]
        );
        Ok(())
    })
}

#[test]
fn a_violation_fails_its_own_job_and_the_server() -> Result<()> {
    with_cases(|rdma, program| {
        let mut cluster = Cluster::start(&["--hosts=a"])?;
        let mut guilty = cluster.join("a")?;
        guilty.env("EFA_TEST_PROVIDER", rdma.stock_provider()?).arg(&program).arg("rules::left_waiting");
        assert_fails(&mut guilty, 123, "send ring overrun")?;
        cluster.join("a")?.arg(rdma.program("ibv_devinfo")).stdout_text()?;
        assert_eq!(cluster.stats()?["violations"].as_array().map(Vec::len), Some(1));
        cluster.ctl("stop")?.run()?;
        assert_eq!(cluster.server.wait()?.code(), Some(123));
        Ok(())
    })
}

#[test]
fn the_end_of_a_host_or_of_the_cluster_ends_all_that_a_command_started() -> Result<()> {
    let mut cluster = Cluster::start(&["--hosts=a,b,c"])?;
    let start = |host| {
        start_until(cluster.join(host)?.args(["sh", "-c", "(sleep 1000 &); echo started; sleep 1000"]), "started")
    };
    let [mut a, mut b] = [start("a")?, start("b")?];
    cluster.ctl("kill-host a")?.run()?;
    assert_eq!(wait_for_all(&mut a)?.signal(), Some(9));
    assert_eq!(b.try_wait()?, None);
    cluster.server.kill()?;
    assert_eq!(wait_for_all(&mut b)?.code(), Some(125));

    // What the killed server left is in nobody's way.
    cluster.server.wait()?;
    let mut next = Cluster::start_in(&cluster.folder, &["--hosts=d"])?;
    let mut d = start_until(next.join("d")?.args(["sh", "-c", "echo started; sleep 1000"]), "started")?;
    terminate(&next.server)?;
    assert_eq!(wait_for_all(&mut d)?.signal(), Some(9));
    assert!(next.server.wait()?.success());
    assert_eq!(fs::read_dir(&cluster.folder)?.count(), 0);
    Ok(())
}

#[test]
fn a_command_may_join_from_other_namespaces() -> Result<()> {
    with_cases(|rdma, program| {
        let (cluster, elsewhere) = (Cluster::start(&[])?, tempfile::tempdir()?);
        // As in a container, the folder appears under another name.
        let script = r#"mount --bind "$1" "$2" && exec "$3" run --join "$2" --host local "$4" traffic::sample"#;
        let mut command = time_limited("unshare", LIMIT);
        command.args(["--map-root-user", "--mount", "--net", "sh", "-c", script, "sh"]);
        command.arg(&cluster.folder).arg(elsewhere.path()).arg(artefacts::efa_sim()?).arg(program);
        testbed::job::with(Ok(rdma.clone()), |rdma| command.env("EFA_TEST_PROVIDER", rdma.stock_provider()?).run())
    })
}

#[test]
fn a_bad_order_is_refused_and_changes_nothing() -> Result<()> {
    with_cases(|rdma, program| {
        let cluster = Cluster::start(&["--hosts=a,b", "--devices=2"])?;
        for (order, expected) in [
            ("partition a z", "there is no host `z`: the hosts are a, b"),
            ("partition a a/2", "host `a` has no NIC `2`"),
            ("partition a/0 a/rdmap79s0", "the same NIC"),
            ("delay a a 5", "the delay must be a time"),
            ("heal a", "<OTHER>"),
            ("kill-host a/0", "there is no host `a/0`"),
            ("fault status:code=rnr --on z", "there is no host `z`"),
            ("fault status:code=rnr,when=now", "has no setting `when`"),
            ("fault command:name=make-qp", "create-qp"),
            ("fault firmware-hang:device=1 --on a/0", "there is no device 1"),
        ] {
            assert_fails(&mut cluster.ctl(order)?, 125, expected)?;
        }
        assert_fails(cluster.join("z")?.arg("true"), 125, "there is no host `z`")?;
        assert_fails(cluster.join("a")?.args(["--reorder", "true"]), 125, "cannot be used with")?;
        let mut untouched = cluster.join("a")?;
        untouched.env("EFA_TEST_PROVIDER", rdma.stock_provider()?);
        untouched.arg(program).arg("traffic::rdma_between_two_devices").run()
    })
}

#[test]
fn a_folder_that_will_not_do_is_refused_and_left_as_it_was() -> Result<()> {
    let serve = |folder: &Path, hosts: &str| -> Result<Command> {
        let mut command = efa_sim(&["serve", "--hosts", hosts])?;
        command.arg(folder);
        Ok(command)
    };
    let cluster = Cluster::start(&[])?;
    assert_fails(&mut serve(&cluster.folder, "a")?, 125, "already running")?;
    cluster.stats()?;

    let folder = tempfile::tempdir()?;
    let (path, precious) = (folder.path(), folder.path().join("hosts/precious"));
    fs::create_dir_all(&precious)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))?;
    assert_fails(&mut serve(path, "a")?, 125, "other users can reach it")?;
    fs::set_permissions(path, Permissions::from_mode(0o700))?;
    assert_fails(&mut serve(path, "a")?, 125, "something called `hosts`")?;
    assert!(precious.exists());

    assert_fails(&mut serve(&path.join("new"), "a,b,a")?, 125, "`a` is given twice")?;
    assert_fails(&mut serve(&path.join("new"), "../a")?, 125, "a host is NAME or NAME@ZONE")?;
    assert!(!path.join("new").exists());
    assert_fails(efa_sim(&["ctl"])?.arg(path).arg("stats"), 125, "no cluster is running")?;
    assert_fails(&mut efa_sim(&["ctl", "stats"])?, 125, "name the cluster's folder")
}

#[test]
fn the_example_in_the_manual_recovers() -> Result<()> {
    with_cases(|rdma, _| {
        let manual = fs::read_to_string(root().join("docs/efa-sim.md"))?;
        let blocks = manual.split("```sh\n").skip(1).filter_map(|rest| Some(rest.split_once("```")?.0));
        let script = blocks.into_iter().find(|block| block.contains("./resend")).context("the example is missing")?;
        let folder = tempfile::tempdir()?;
        let program = CProgram::new("resend").source("examples/resend.c").build(rdma)?;
        std::os::unix::fs::symlink(program, folder.path().join("resend"))?;
        std::os::unix::fs::symlink(artefacts::efa_sim()?, folder.path().join("efa-sim"))?;
        let mut shell = time_limited("sh", LIMIT);
        shell.args(["-ec", &format!("PATH=$PWD:$PATH\n{script}")]).current_dir(&folder).env_remove("LD_LIBRARY_PATH");
        let output = shell.output()?;
        let text = describe(&output);
        assert!(output.status.success() && !text.contains("hazard"), "{text}");
        assert!(text.contains("message 0: status 15, sending it again\n"), "{text}");
        assert!(text.contains("received all 100 messages\n"), "{text}");
        Ok(())
    })
}
