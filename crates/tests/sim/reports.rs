// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `--stats` and `--trace`, on a program whose traffic is known.

use anyhow::Result;
use serde_json::{Value, json};
use testbed::{CommandExt, Provider, Sim};

use crate::support::with_cases;

const SAMPLE: &str = "traffic::sample";

#[test]
fn statistics_as_json() -> Result<()> {
    with_cases(|rdma, program| {
        let file = tempfile::NamedTempFile::new()?;
        let sim = Sim::new(rdma, Provider::Stock).option(format!("--stats={}", file.path().display()));
        sim.command(program)?.arg(SAMPLE).run()?;
        let stats: Value = serde_json::from_slice(&std::fs::read(&file)?)?;
        let (sender, receiver, process) = (&stats["qps"][0], &stats["qps"][1], &stats["processes"][0]);
        let sends = json!({"messages": 3, "packets": 3, "bytes": 300});
        let write = json!({"messages": 1, "packets": 3, "bytes": 20000});
        assert_eq!(stats["version"], 1);
        assert_eq!([&sender["send"], &receiver["recv"]], [&sends; 2]);
        assert_eq!([&sender["write"], &receiver["remote_write"]], [&write; 2]);
        assert_eq!(sender["errors"], json!({"bad-dest-qp": 1}));
        assert_eq!(process["providers"], json!([rdma.stock_provider()?]));
        assert_eq!(process["undestroyed"], json!({"ah": 2, "cq": 2, "mr": 2, "pd": 2, "qp": 1}));
        Ok(())
    })
}

#[test]
fn statistics_and_trace_as_text() -> Result<()> {
    with_cases(|rdma, program| {
        let output = Sim::new(rdma, Provider::Stock)
            .option("--stats")
            .option("--trace")
            .command(program)?
            .arg(SAMPLE)
            .output()?;
        let text =
            String::from_utf8(output.stderr)?.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        for expected in [
            "rdmap79s0 command modify-qp qp=1 mask=0x10001 from=Rtr to=Rts: ok\n",
            "rdmap79s0 QP 0 wqe 1 op=send id=0x51 ah=0 dest=1 qkey=0x11223344 length=100 local=",
            "rdmap79s0 QP 0 cqe queue=send op=send id=0x51 status=ok\n",
            " status=ok length=100 ah=1 source=0\n",
            "QP 0 (srd)\n send 3 messages 3 packets 300 bytes\n",
            "errors 1 bad-dest-qp\n",
            "left undestroyed: 2 ah, 2 cq, 2 mr, 2 pd, 1 qp\n",
        ] {
            assert!(text.contains(expected), "no {expected:?} in\n{text}");
        }
        Ok(())
    })
}
