// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor inspect` finds what is stuck, spares what is only slow or idle, and calls nothing healthy that it cannot
//! see.

use anyhow::Result;
use serde_json::{Value, json};
use testbed::job::{self, Job};
use testbed::{CProgram, Profile, Provider, RdmaCore, artefacts, debian, python};

use crate::cases::{INSPECT, Jobs};
use crate::report::{Report, list, text};

#[test]
fn a_nic_whose_firmware_has_stopped_is_named_on_either_provider() -> Result<()> {
    Provider::BOTH.into_iter().try_for_each(|provider| {
        Jobs::on(provider, |jobs| {
            let report = jobs.inspect("firmware_hang")?;
            report.assert_has("firmware-silent", "NIC rdmap79s0 has stopped", "dmesg");
            assert_eq!((report.problem_ids(), text(&report.json["state"])), (vec!["firmware-silent"], "stuck"));
            Ok(())
        })
    })
}

#[test]
fn a_cq_that_was_overrun() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        // The phase shows the first. It hides the others, which are overrun by two laps, and the last is on a late lap.
        for (polled, unpolled) in [("1", "20"), ("1", "40"), ("50", "40")] {
            let sim = jobs.sim.clone().option("--keep-going").setting("polled", polled).setting("unpolled", unpolled);
            // The exit status is efa-sim's, which may have seen the overrun too.
            let output = Jobs { sim, rdma: jobs.rdma.clone() }.run("overrun", &format!("{INSPECT} --json"))?;
            let report = Report::parse(&output.stdout)?;
            report.assert_has("cq-overrun", "overrun, so completions are lost", "as deep as all its queues");
            assert_eq!(report.problem_ids(), ["cq-overrun"], "{polled} and {unpolled}");
        }
        Ok(())
    })
}

#[test]
fn a_session_that_is_never_completed() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        jobs.inspect("open_session")?.assert_finds("session-open", "QP 0 (2 requests)", "ibv_wr_complete");
        Ok(())
    })
}

#[test]
fn a_new_qp_is_not_taken_for_the_one_that_had_its_number() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let report = Report::of(&jobs.run("reusing", r#""$EFA_TEST_doctor" inspect --json --timeout=1 $JOB"#)?)?;
        assert!(report.problem_ids().is_empty(), "{:#}", report.json);
        Ok(())
    })
}

#[test]
fn libfabric_s_last_request_has_fi_more() -> Result<()> {
    job::with(debian::ensure(&["libfabric-dev"]).and_then(|()| job::conda_stack()), |rdma| {
        let program = CProgram::new("fabric-more").standalone().source("crates/tests/doctor/c/more.c");
        // It runs on conda-forge's libfabric. Debian's needs a library whose link only an installation makes.
        let program = program.library("-Wl,--allow-shlib-undefined");
        let job =
            Job::new(program.library("-lfabric").build(&RdmaCore::system()?)?, "").arg(format!("{INSPECT} --json"));
        let job = job.env("LD_LIBRARY_PATH", &rdma.lib_dir).env("EFA_TEST_doctor", artefacts::efa_doctor()?);
        for direct in [true, false] {
            let job = job.clone().env("FI_EFA_USE_DATA_PATH_DIRECT", u8::from(direct).to_string());
            let report = Report::parse(job.run(rdma, Provider::Ours)?.text.as_bytes())?;
            report.assert_finds("session-open", "QP 0 (3 requests)", "without FI_MORE");
            let qp = &report.json["qps"][0];
            assert_eq!(json!([qp["send"]["direct"], qp["send"]["in_device"], qp["unposted"]]), json!([direct, 0, 3]));
        }
        Ok(())
    })
}

#[test]
fn a_job_that_pauses_or_needs_no_receives_is_healthy() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let report = Report::of(&jobs.run("slow_steps", r#""$EFA_TEST_doctor" inspect --json $JOB"#)?)?;
        report.assert_healthy();
        assert_eq!(report.json["state"], "working");
        jobs.inspect("without_receives")?.assert_healthy();
        Ok(())
    })
}

#[test]
fn what_cannot_be_seen_is_not_healthy() -> Result<()> {
    Jobs::on(Provider::Stock, |jobs| {
        jobs.inspect("missing_receive")?.assert_cannot_tell("does not describe its objects", "libefa-run");
        Ok(())
    })?;
    Jobs::on(Provider::Ours, |jobs| {
        let report = Report::of(&jobs.run("forked", &format!("JOB=$CHILD; {INSPECT} --json"))?)?;
        report.assert_cannot_tell("only inherited its devices", "its parent");
        Ok(())
    })
}

#[test]
fn a_stuck_qp_among_a_thousand_large_cqs() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let jobs = Jobs { sim: jobs.sim.device(&Profile::default().with("max_cq=2048"))?, ..jobs };
        let report = jobs.inspect("many_cqs")?;
        report.assert_finds("sends-stuck", "QP 0 (1 request)", "no receive posted");
        assert_eq!(list(&report.json["cqs"]).iter().filter(|cq| cq["readable"] == true).count(), 1089);
        Ok(())
    })
}

#[test]
fn nixl_s_libibverbs_beside_the_host_s_is_no_conflict() -> Result<()> {
    const WHEELS: [&str; 3] = ["--no-deps", "nixl-cu12==1.5.2", "numpy==2.2.6"];
    // The wheel's libnl and the host's crash in each other's exit handlers.
    const SCRIPT: &str = "import ctypes, os, sys; from nixl_cu12 import nixl_agent, nixl_agent_config
agent = nixl_agent('a', nixl_agent_config(enable_prog_thread=False, backends=['UCX']))
ctypes.CDLL(None).prctl(0x59616d61, ctypes.c_long(-1))  # PR_SET_PTRACER, PR_SET_PTRACER_ANY
os.system(f'JOB={os.getpid()}; {sys.argv[1]}'); os._exit(0)";
    job::with(python::environment(&WHEELS).and_then(|_| RdmaCore::latest()), |rdma| {
        let job = Job::new(python::environment(&WHEELS)?.join("bin/python"), "-c")
            .arg(SCRIPT)
            .arg(format!("{INSPECT} --json"));
        let job = job.env("UCX_TLS", "srd").env("EFA_TEST_doctor", artefacts::efa_doctor()?);
        let output = job.env("LD_LIBRARY_PATH", &rdma.lib_dir).run(rdma, Provider::Ours)?.text;
        let report = Report::parse(&output.as_bytes()[output.find("{\n").unwrap_or(0)..])?;
        let copies = list(&report.json["libraries"]).iter().filter(|library| library["kind"] == "libibverbs");
        let mut bundled: Vec<_> = copies.map(|library| library["bundled"].as_bool()).collect();
        bundled.sort();
        assert_eq!(bundled, [Some(false), Some(true)]);
        assert_eq!(report.findings(), [] as [&Value; 0]);
        Ok(())
    })
}
