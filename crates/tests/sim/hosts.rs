// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Hosts with namespaces of their own, and `efa-sim ssh`.

use std::process::Command;

use anyhow::Result;
use testbed::job::with;
use testbed::{CommandExt, RdmaCore, artefacts, time_limited};

use crate::support::{LIMIT, assert_fails, efa_sim};

/// `unshare`'s options for an ordinary user, and for the machine's administrator, whoever runs the tests.
const USER: &[&str] = &["--map-user=1000", "--map-group=1000"];
const ROOT: &[&str] = &["--map-root-user"];

const TWO_HOSTS: &str = "--instance=p4d.24xlarge --hosts=a,b";

/// A shell script that runs as `who`. It has `efa-sim` in `$SIM`, and rdma-core's programs on its `PATH`.
fn shell(rdma: &RdmaCore, who: &[&str], script: &str) -> Result<Command> {
    let mut command = time_limited("unshare", LIMIT);
    let path = format!("{}:{}", rdma.prefix.join("bin").display(), std::env::var("PATH")?);
    command.args(who).args(["sh", "-ec", script]).env_remove("LD_LIBRARY_PATH");
    command.env("SIM", artefacts::efa_sim()?).env("PATH", path).env("LC_ALL", "C").env("SHELL", "/bin/sh");
    Ok(command)
}

/// Runs a script on the first of two hosts, where it must print `expected`.
fn assert_prints(who: &[&str], script: &str, expected: &str) -> Result<()> {
    with(RdmaCore::latest(), |rdma| {
        let mut command = shell(rdma, who, &format!(r#"exec "$SIM" run {TWO_HOSTS} bash -ec "$SCRIPT""#))?;
        assert_eq!(command.env("SCRIPT", script).stdout_text()?, expected);
        Ok(())
    })
}

#[test]
fn each_has_its_own_name_address_and_shared_memory() -> Result<()> {
    let script = r#"
        show='echo $(id -u) $(uname -n) $(getent hosts $(uname -n)) $(ls /dev/shm) $(tail -n +2 /proc/sysvipc/shm | wc -l)'
        touch /dev/shm/mine; ipcmk -M 4096 >/dev/null
        ssh b "$show"; ssh b "ssh a '$show'"
        boot=/proc/sys/kernel/random/boot_id; { cat $boot; ssh b cat $boot; ssh a cat $boot; } | sort -u | wc -l"#;
    assert_prints(USER, script, "1000 b 10.0.0.2 b 0\n1000 a 10.0.0.1 a mine 1\n2\n")?;
    assert_prints(ROOT, script, "0 b 10.0.0.2 b 0\n0 a 10.0.0.1 a mine 1\n2\n")
}

#[test]
fn no_route_or_interface_leads_outside() -> Result<()> {
    let script = "cat /sys/class/net/*/operstate; tail -n +3 /proc/net/dev | cut -d: -f1 | xargs
        tail -n +2 /proc/net/route | cut -f1-3,8; grep ^hosts /etc/nsswitch.conf || echo hosts: files";
    // The one route is to 10.0.0.0/24, with no gateway.
    assert_prints(USER, script, "up\nunknown\nlo eth0\neth0\t0000000A\t00000000\t00FFFFFF\nhosts: files\n")
}

/// The server outlives the `ssh` that starts it, and must keep its device.
#[test]
fn a_server_left_running_by_ssh_is_reached_by_name() -> Result<()> {
    let script = "ssh b 'ibv_ud_pingpong -g 0 -n 10 >/dev/null 2>&1 &'
        until ssh b cat /proc/net/tcp /proc/net/tcp6 | grep -q ' 0A '; do sleep 0.1; done
        ibv_ud_pingpong -g 0 -n 10 b | grep -o '10 iters'";
    assert_prints(USER, script, "10 iters\n")
}

#[test]
fn ssh_takes_what_launchers_pass_to_the_real_one() -> Result<()> {
    let script = r#"
        ssh -x -o BatchMode=yes -tt -p 22 me@10.0.0.2 echo '$EFA_SIM_HOST' -n '|' tr b B
        ssh b -q ssh localhost uname -n; echo 'uname -n' | ssh b; echo unread | ssh -n b wc -c
        cd /usr; "$SIM" ssh b pwd
        ssh b exit 7 || echo $?; ssh b 'kill -9 $$' || echo $?; ssh c true 2>&1 || echo $?"#;
    let unknown = "efa-sim: ssh: there is no host `c`: the hosts are a, b";
    assert_prints(USER, script, &format!("B -n\nb\nb\n0\n/usr\n7\n255\n{unknown}\n255\n"))
}

#[test]
fn a_partition_leaves_tcp_alone_and_kill_host_does_not() -> Result<()> {
    // A host that is up refuses a connection to a port on which nothing listens.
    let script = r#"
        state() { if timeout $1 bash -c '</dev/tcp/b/9' 2>&1 | grep -q refused; then echo up; else echo silent; fi; }
        exec 3< <(ssh b 'touch /dev/shm/old; setsid sleep 1000 & echo started'); read -r _ <&3
        "$SIM" ctl partition a b; state 60
        "$SIM" ctl kill-host b; state 1; cat <&3
        ssh b true 2>/dev/null || echo $?
        "$SIM" run --join "$EFA_SIM_FOLDER" --host b ls /dev/shm; state 60"#;
    assert_prints(USER, script, "up\nsilent\n255\nup\n")
}

#[test]
fn killing_the_commands_own_host_kills_it_and_says_so() -> Result<()> {
    with(RdmaCore::latest(), |rdma| {
        let script = format!(r#""$SIM" run {TWO_HOSTS} sh -c '"$SIM" ctl kill-host a; sleep 1000' || exit $?"#);
        assert_fails(&mut shell(rdma, USER, &script)?, 128 + 9, "efa-sim: host a was killed")
    })
}

/// The output ends only when every process that has it is gone.
#[test]
fn nothing_outlives_the_cluster() -> Result<()> {
    assert_prints(USER, "ssh b 'setsid sleep 1000 &'; sleep 1000 & echo done", "done\n")
}

#[test]
fn a_served_cluster_is_joined_from_outside_even_in_shared_memory() -> Result<()> {
    with(RdmaCore::latest(), |rdma| {
        let folder = tempfile::tempdir_in("/dev/shm")?;
        let script = format!(
            r#""$SIM" serve cluster {TWO_HOSTS} | {{
                read -r _; trap '"$SIM" ctl cluster stop' EXIT
                "$SIM" run --join cluster --host b ssh a 'uname -n; ibv_devices | grep -c rdmap'
                "$SIM" ssh --join cluster b uname -n
            }}; ls"#
        );
        assert_eq!(shell(rdma, USER, &script)?.current_dir(&folder).stdout_text()?, "a\n4\nb\n");
        Ok(())
    })
}

#[test]
fn where_namespaces_are_forbidden_it_says_how_to_do_without() -> Result<()> {
    with(RdmaCore::latest(), |rdma| {
        // The limit belongs to the test's own user namespace.
        let script = |options| {
            format!(r#"echo 0 >/proc/sys/user/max_net_namespaces; "$SIM" run {TWO_HOSTS} {options} ibv_devices"#)
        };
        assert_fails(&mut shell(rdma, ROOT, &script(""))?, 125, "or pass --no-namespaces")?;
        assert!(shell(rdma, ROOT, &script("--no-namespaces"))?.stdout_text()?.contains("rdmap160s27"));
        Ok(())
    })
}

#[test]
fn without_an_instance_type_hosts_share_the_machines() -> Result<()> {
    let script = "echo $EFA_SIM_HOST; readlink /proc/self/ns/net /proc/self/ns/uts /proc/self/ns/ipc /proc/self/ns/mnt";
    let outside = Command::new("sh").args(["-c", script]).env("EFA_SIM_HOST", "b").stdout_text()?;
    let mut inside = efa_sim(&["run", "--hosts=a,b"])?;
    assert_eq!(inside.arg(artefacts::efa_sim()?).args(["ssh", "b", script]).stdout_text()?, outside);
    Ok(())
}

#[test]
fn hosts_that_no_name_could_reach_are_refused() -> Result<()> {
    let too_many = (0..129).map(|number| format!("h{number}")).collect::<Vec<_>>().join(",");
    let clash = "would lead to another address";
    for (hosts, expected) in [("a,A", clash), ("localhost", clash), ("1,2", clash), (&too_many, "128 at most")] {
        assert_fails(&mut efa_sim(&["run", "--instance=c5n.18xlarge", "--hosts", hosts, "true"])?, 125, expected)?;
    }
    Ok(())
}
