//! The Debian packages' life on a scratch Debian 12 system.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::Result;
use dist::{ABIS, ScratchRoot, VERSION, debs, entries, library_name, loaded_providers, tarball};
use testbed::{CommandExt, artefacts, or_skip, root};

/// Names a folder of packages to test, in place of building them.
const PACKAGES_VARIABLE: &str = "LIBEFA_DEBS";

const INSTALL: &str = "dpkg --install /debs/libefa-rs_*.deb /debs/libefa-rs-dev_*.deb";
const APT_INSTALL: &str = "apt-get install --yes --no-install-recommends";

struct System(ScratchRoot);

impl System {
    /// With Debian's rdma-core and our tools.
    fn new(root: ScratchRoot, packages: &[PathBuf]) -> Result<Self> {
        fs::create_dir(root.path("/debs"))?;
        for package in packages {
            let name = package.file_name().unwrap_or_default();
            fs::copy(package, root.path("/debs").join(name))?;
        }
        let script = format!(
            "apt-get update
            {APT_INSTALL} ibverbs-utils libibverbs-dev gcc libc6-dev pkgconf iproute2 \
                /debs/libefa-rs-tools_*.deb"
        );
        root.online(&script).stdout_text()?;
        Ok(Self(root))
    }

    fn run(&self, script: &str) -> Result<String> {
        self.0.offline(script).stdout_text()
    }

    /// Every path of note, where each link points, and the diversions.
    fn state(&self) -> Result<BTreeSet<String>> {
        let state = self.run(
            r"find /etc /usr -printf '%p %y %m %l\n'
            find /etc /usr -name '*efa*' -type f -exec md5sum {} +
            dpkg-divert --list
            dpkg --verify ibverbs-providers libibverbs-dev",
        )?;
        Ok(state.lines().map(Into::into).collect())
    }

    fn assert_state(&self, expected: &BTreeSet<String>) -> Result<()> {
        let state = self.state()?;
        let changed: Vec<_> = state.symmetric_difference(expected).collect();
        assert!(changed.is_empty(), "{changed:#?}");
        Ok(())
    }

    /// Debian's own programs work, on the provider with this file name and on no other.
    fn assert_provider(&self, name: &str) -> Result<()> {
        let output = self.run(
            r#"ldconfig
            ip link set lo up
            rm -f /tmp/loader.*
            timeout 120 efa-sim run -- sh -euc '
                export LD_DEBUG=files LD_DEBUG_OUTPUT=/tmp/loader
                ibv_devinfo
                ibv_ud_pingpong -g 0 -s 1024 -n 100 -c &
                until ss -Htln | grep -q :18515; do sleep 0.1; done
                ibv_ud_pingpong -g 0 -s 1024 -n 100 -c 127.0.0.1
                wait $!'
            cat /tmp/loader.*"#,
        )?;
        assert!(output.contains("PORT_ACTIVE"), "{output}");
        assert_eq!(output.matches("100 iters in").count(), 2);
        let is_another = |line: &str| line.contains("calling init:") && line.contains("libmlx5");
        assert!(output.lines().any(is_another), "mlx5 did not load");

        let loaded = Vec::from_iter(loaded_providers(&output));
        assert_eq!(loaded.len(), 1, "{loaded:?}");
        let files = self.run(&format!("realpath {} /usr/lib/*/libefa.so.1", loaded[0]))?;
        let is_expected = |file: &str| file.ends_with(&format!("/{name}"));
        assert!(files.lines().all(is_expected), "{files} is not {name}");
        Ok(())
    }

    fn assert_ours(&self) -> Result<()> {
        self.assert_provider(&library_name())
    }

    fn assert_stock(&self) -> Result<()> {
        let files = self.run(r"dpkg --listfiles ibverbs-providers | grep -o 'libefa\.so\.1\..*'")?;
        self.assert_provider(files.trim())?;
        assert_eq!(self.run("dpkg-divert --list '*efa*'")?, "");
        Ok(())
    }

    /// Makes `/tmp/NAME.deb` of the package in `file`: a later version, changed by `edit`.
    fn repack(&self, file: &str, name: &str, version: &str, edit: &str) -> Result<()> {
        self.run(&format!(
            "dpkg-deb --raw-extract {file} /tmp/{name}
            cd /tmp/{name}
            sed -i 's/^Version: .*/Version: {version}/' DEBIAN/control
            {edit}
            dpkg-deb -Znone --build . /tmp/{name}.deb"
        ))
        .map(drop)
    }
}

fn packages() -> Result<Vec<PathBuf>> {
    if let Some(dir) = env::var_os(PACKAGES_VARIABLE) {
        return entries(&root().join(dir));
    }
    let out = artefacts::target_dir().join("test-packages");
    fs::create_dir_all(&out)?;
    debs::build_in_scratch_root(&tarball::make(&out)?, &out)
}

fn install_then_remove_or_purge(system: &System) -> Result<()> {
    system.assert_stock()?;
    let stock = system.state()?;
    for way_out in ["--remove", "--purge"] {
        system.run(INSTALL)?;
        system.assert_ours()?;
        system.run(&format!("dpkg {way_out} libefa-rs-dev libefa-rs"))?;
        system.assert_state(&stock)?;
        system.assert_stock()?;
    }
    Ok(())
}

/// The call is one that Debian 12's own header and library lack.
fn build_a_program(system: &System) -> Result<()> {
    system.run(INSTALL)?;
    let program = r#"#include <infiniband/efadv.h>
        int main(void) {
            struct efadv_sq_depth_attr attr = { 0 };
            struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
            return efadv_get_max_sq_depth(context, &attr, sizeof(attr)) <= 0;
        }"#;
    fs::write(system.0.path("/tmp/depth.c"), program)?;
    let page = system.run(
        "cc -Wall -Werror /tmp/depth.c -o /tmp/depth $(pkg-config --cflags --libs 'libefa >= 1.7' libibverbs)
        efa-sim run -- /tmp/depth
        efa-sim run -- efa-doctor >&2
        zcat /usr/share/man/man7/efadv.7.gz",
    )?;
    assert!(page == fs::read_to_string(root().join("man/efadv.7"))?);
    Ok(())
}

/// The later version gives up one link, whose diversion must end.
fn upgrade_ours(system: &System) -> Result<()> {
    let drop_link = "rm usr/lib/*/libibverbs/libefa-rdmav57.so
        sed -i 's|/usr/[^ ]*rdmav57.so ||' DEBIAN/p*";
    let later = format!("{VERSION}-99");
    system.repack("/debs/libefa-rs_*.deb", "later", &later, drop_link)?;
    system.run("dpkg --remove libefa-rs-dev; dpkg --install /tmp/later.deb")?;
    assert_eq!(system.run("dpkg-divert --list '*rdmav57*'")?, "");
    system.assert_ours()?;
    system.run(INSTALL)?;
    system.assert_ours()
}

/// No stable Debian has these yet, so they are Debian 12's packages under other names.
fn meet_later_abis(system: &System) -> Result<()> {
    let download = "cd /tmp; apt-get download ibverbs-providers libibverbs1";
    system.0.online(download).stdout_text()?;
    let add_links = ABIS.map(|n| format!("ln -sf ../libefa.so.1.2.44.0 libefa-rdmav{n}.so"));
    let edit = format!("(cd usr/lib/*/libibverbs; {})", add_links.join("; "));
    system.repack("/tmp/ibverbs-providers_*.deb", "providers", "65.0-1", &edit)?;
    let targets = system.run(
        "dpkg --remove libefa-rs-dev libibverbs-dev >&2
        dpkg --install /tmp/providers.deb >&2
        realpath /usr/lib/*/libibverbs/libefa-rdmav*.so",
    )?;
    assert_eq!(targets.matches(&library_name()).count(), ABIS.len());

    system.repack("/tmp/libibverbs1_*.deb", "unsupported", "66.0-1", "")?;
    let plan = system.run("apt-get install --simulate /tmp/unsupported.deb")?;
    assert!(plan.contains("Remv libefa-rs "), "{plan}");
    system.run("dpkg --install /tmp/ibverbs-providers_*.deb")?;
    system.assert_ours()
}

fn upgrade_to_debian_13s_rdma_core(system: &System) -> Result<()> {
    let upgrade = format!(
        "sed -i s/bookworm/trixie/ /etc/apt/sources.list
        apt-get update
        {APT_INSTALL} libibverbs1 ibverbs-providers ibverbs-utils"
    );
    system.0.online(&upgrade).stdout_text()?;
    let release = system.run("realpath /usr/lib/*/libibverbs.so.1")?;
    assert!(release.contains(".56."), "{release}");
    system.assert_ours()?;
    system.run("dpkg --remove libefa-rs")?;
    assert_eq!(system.run("dpkg --verify ibverbs-providers")?, "");
    system.assert_stock()
}

#[test]
#[ignore = "needs root and a release build of its own: cargo xtask test-packages"]
fn the_packages_build_install_upgrade_and_go() -> Result<()> {
    let Some(root) = or_skip("the Debian packages", ScratchRoot::minimal())? else {
        return Ok(());
    };
    let system = System::new(root, &packages()?)?;
    install_then_remove_or_purge(&system)?;
    build_a_program(&system)?;
    upgrade_ours(&system)?;
    meet_later_abis(&system)?;
    upgrade_to_debian_13s_rdma_core(&system)
}

/// These repeat what the Rust sources say, and only the long test would notice a difference.
#[test]
fn the_control_files_are_up_to_date() -> Result<()> {
    let read = |name| fs::read_to_string(root().join(name));
    assert!(read("debian/changelog")?.starts_with(&format!("libefa-rs ({VERSION}-")));

    let next_release = testbed::RdmaCore::LATEST + 1;
    assert!(read("debian/control")?.contains(&format!("libibverbs1 (<< {next_release}~)")));

    let mut exported = BTreeSet::new();
    for line in read("libefa.map")?.lines().filter(|l| l.starts_with("EFA_")) {
        let mut words = line.split([' ', ';']);
        let node = words.next().unwrap_or_default();
        let functions = words.filter(|word| word.starts_with("efadv_"));
        exported.extend(functions.chain([node]).map(|name| format!("{name}@{node}")));
    }
    let symbols = read("debian/libefa-rs.symbols")?;
    let listed = symbols.split_whitespace().filter(|word| word.contains('@'));
    assert_eq!(listed.map(String::from).collect::<BTreeSet<_>>(), exported);
    Ok(())
}
