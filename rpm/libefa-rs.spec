# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# Packages the binaries of the portable tarball. `cargo xtask dist --portable` runs
#   rpmbuild -bb --target ARCH --define 'libefa_version VERSION' --define '_sourcedir FOLDER' libefa-rs.spec
# where FOLDER has that tarball, rpm/switch and scripts/rdma-core.sh.

# These are spelled out, because the rpmbuild of other distributions has other values.
%global libdir /usr/lib64
%global home %{libdir}/libefa-rs
%global docdir /usr/share/doc/libefa-rs

# The binaries are finished, and may be for another architecture: nothing is to strip or index them.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
# Every rpm from that of RHEL 8 on reads this, and accepts these digests in FIPS mode.
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8

Name: libefa-rs
Version: %{libefa_version}
Release: 1
Summary: libibverbs provider for the Elastic Fabric Adapter, in Rust
License: BSD-2-Clause OR GPL-2.0-only
Source0: libefa-rs-%{version}-%{_target_cpu}-linux.tar.gz
Source1: switch
Source2: rdma-core.sh
ExclusiveArch: x86_64 aarch64

# The package must not offer libefa.so.1 in place of libibverbs, whose provider is the one to fall back on.
AutoReqProv: no
# Any version: vendors number theirs differently, and where the provider cannot serve it stands aside.
Requires: libibverbs
Requires: glibc >= 2.28
Requires: libgcc
Requires: coreutils
Requires: grep
Requires: sed

%description
The Elastic Fabric Adapter (EFA) is the RDMA network device of Amazon EC2.
libefa-rs is a drop-in replacement for its userspace driver in rdma-core.

Installing this package makes libibverbs, and programs linked with -lefa, use
libefa-rs. Removing it brings the stock EFA provider back. It also has efa-sim,
which runs a program as if the host had an EFA device, efa-doctor, which checks
a host, and libefa-run, which chooses the provider of one job.

%prep
%setup -q -n libefa-rs-%{version}-%{_target_cpu}-linux

%install
for folder in %{home} /usr/bin /usr/share/man %{docdir}; do mkdir -p %{buildroot}$folder; done
cp -a lib/libefa.so* %{buildroot}%{home}
install -m 755 %{SOURCE1} %{buildroot}%{home}
install -m 644 %{SOURCE2} %{buildroot}%{home}
cp -a lib/efa-sim %{buildroot}%{libdir}
ln -s ../lib64/efa-sim/efa-sim ../lib64/efa-sim/libefa-run %{buildroot}/usr/bin
cp -a bin/efa-doctor %{buildroot}/usr/bin
cp -a share/man/man1 %{buildroot}/usr/share/man
cp -a share/doc/libefa-rs/. %{buildroot}%{docdir}

%post
%{home}/switch on

# This runs at the end of any transaction that installs or upgrades libibverbs, whatever its package is called.
%transfiletriggerin -- %{libdir}/libibverbs /etc/libibverbs.d
%{home}/switch on

%preun
if [ "$1" = 0 ]; then
    %{home}/switch off
fi

# After a downgrade, libefa.so.1 still names the file that has just been removed.
%postun
/sbin/ldconfig

%files
%defattr(-,root,root)
%{home}
%{libdir}/efa-sim
/usr/bin/efa-doctor
/usr/bin/efa-sim
/usr/bin/libefa-run
%doc /usr/share/man/man1/*
%doc %{docdir}
