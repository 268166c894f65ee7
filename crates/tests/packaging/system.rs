// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A scratch system on which packages come and go, and the checks of which provider its programs then get.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use dist::{ScratchRoot, library_name};
use testbed::{CommandExt, RdmaCore};

use crate::stand_in::{StandIn, build_probes};

pub const APT_INSTALL: &str = "apt-get install --yes --no-install-recommends";

const STANDING_ASIDE: &str = "libefa: standing aside for the stock provider";

pub struct System {
    pub root: ScratchRoot,
    /// The `efa-sim` to run, which must be there whether or not the package under test is.
    pub sim: &'static str,
}

impl System {
    /// Installs Debian's `packages`, and copies `files` to `/packages`.
    pub fn new(root: ScratchRoot, files: &[PathBuf], packages: &str, sim: &'static str) -> Result<Self> {
        fs::create_dir(root.path("/packages"))?;
        for file in files {
            fs::copy(file, root.path("/packages").join(file.file_name().unwrap_or_default()))?;
        }
        build_probes(&root.path("/probes"))?;
        root.online(&format!("apt-get update; {APT_INSTALL} iproute2 {packages}")).stdout_text()?;
        Ok(Self { root, sim })
    }

    /// Runs a script with no network, and returns its standard output.
    pub fn run(&self, script: &str) -> Result<String> {
        self.root.offline(script).stdout_text()
    }

    /// Every path of note, where each link points, and the lines that the script `more` prints.
    pub fn state(&self, more: &str) -> Result<BTreeSet<String>> {
        let state = self.run(&format!(
            r"find /etc /usr -printf '%p %y %m %l\n'
            find /etc /usr -name '*efa*' -type f -exec md5sum {{}} +
            ldconfig --print-cache
            {more}"
        ))?;
        Ok(state.lines().map(Into::into).collect())
    }

    /// Requires that [`Self::state`] is again `expected`.
    pub fn assert_state(&self, more: &str, expected: &BTreeSet<String>) -> Result<()> {
        let state = self.state(more)?;
        let changed: Vec<_> = state.symmetric_difference(expected).collect();
        assert!(changed.is_empty(), "{changed:#?}");
        Ok(())
    }

    /// Requires that the provider with this file name serves every kind of program, with no word on stderr.
    pub fn assert_provider(&self, name: &str) -> Result<()> {
        self.assert_probes(&["plain", "linked"], name, 0)?;
        self.assert_traffic()
    }

    pub fn assert_ours(&self) -> Result<()> {
        self.assert_provider(&library_name())
    }

    /// Replaces Debian's libnl, which lacks the symbol versions that the stand-ins' libibverbs asks for.
    pub fn prepare_for_stand_ins(&self) -> Result<()> {
        for name in ["libnl-3.so.200", "libnl-route-3.so.200"] {
            let debians = self.run(&format!("realpath /lib/*-gnu/{name}"))?;
            fs::copy(RdmaCore::latest()?.lib_dir.join(name), self.root.path(debians.trim()))?;
        }
        Ok(())
    }

    /// Takes the system, on which our package is installed, through each kind of upgrade of rdma-core and back.
    /// `install` puts a stand-in in place, and returns what the package manager printed.
    pub fn meet_upgrades(&self, install: impl Fn(StandIn) -> Result<String>) -> Result<()> {
        install(StandIn::Vendor)?;
        self.assert_ours()?;

        install(StandIn::UnknownAbi)?;
        self.assert_probes(&["plain", "linked"], StandIn::UnknownAbi.stock_library(), 1)?;
        self.assert_traffic()?;

        let printed = install(StandIn::LaterSymbols)?;
        assert!(printed.contains("the stock provider stays in use, because it has EFA_1.8"), "{printed}");
        self.assert_probes(&["plain", "linked", "later"], StandIn::LaterSymbols.stock_library(), 0)?;

        install(StandIn::Vendor)?;
        self.assert_ours()?;
        self.assert_disabling_gives(StandIn::Vendor.stock_library())
    }

    /// Requires that `LIBEFA_DISABLE=1` quietly gives a job the stock provider, whose file has this name.
    pub fn assert_disabling_gives(&self, stock: &str) -> Result<()> {
        self.assert_probes(&["plain", "linked"].map(|probe| format!("{probe} LIBEFA_DISABLE=1")), stock, 0)
    }

    /// Each of `probes` is a program's name, and may be followed by variables for it.
    fn assert_probes(&self, probes: &[impl AsRef<str>], provider: &str, notices: usize) -> Result<()> {
        for probe in probes.iter().map(AsRef::as_ref) {
            let (program, variables) = probe.split_once(' ').unwrap_or((probe, ""));
            let output = self.run(&format!("{variables} timeout 120 {} run -- /probes/{program} 2>&1", self.sim))?;
            let lines: Vec<_> = output.lines().collect();
            let is_as_expected = lines.len() == notices + 1
                && lines[..notices].iter().all(|line| line.starts_with(STANDING_ASIDE))
                && lines[notices].ends_with(&format!("/{provider}"));
            assert!(is_as_expected, "{probe} should get {provider}, after {notices} notices:\n{output}");
        }
        Ok(())
    }

    fn assert_traffic(&self) -> Result<()> {
        let output = self.run(&format!(
            "ip link set lo up
            timeout 120 {} run -- sh -euc '
                ibv_ud_pingpong -g 0 -s 1024 -n 100 -c &
                until ss -Htln | grep -q :18515; do sleep 0.1; done
                ibv_ud_pingpong -g 0 -s 1024 -n 100 -c 127.0.0.1
                wait $!'",
            self.sim
        ))?;
        assert!(output.matches("100 iters in").count() == 2 && !output.contains("invalid data"), "{output}");
        Ok(())
    }

    /// Requires that the installed tools work, and that their provider is the copy beside `efa-sim`.
    pub fn assert_tools(&self) -> Result<()> {
        for way in ["--provider bundled", "libefa-run --require"] {
            let provider = self.run(&format!("efa-sim run {way} /probes/linked"))?;
            assert!(provider.ends_with("/efa-sim/libefa.so\n"), "{provider}");
        }
        // The comparison must find the stock provider even where ours has taken its place.
        self.run("efa-sim run -- efa-doctor; efa-sim run -- efa-doctor compare --duration=0 --no-speed --only=bare")
            .map(drop)
    }
}
