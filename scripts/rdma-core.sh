# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
# shellcheck shell=sh
# What the scripts of the Debian package and the RPM need to know of the installed rdma-core. In each function, $1 is
# the folder of libibverbs.so.1. They read strings with grep, because a host need not have binutils.

# Prints the file name by which libibverbs opens an EFA provider. It ends in the name of the library's private ABI,
# such as 34 or a vendor's 64amzn0.
plugin_names() {
	LC_ALL=C grep -aoE 'IBVERBS_PRIVATE_[0-9][A-Za-z0-9_.]*' "$1/libibverbs.so.1" | sort -u |
		sed 's/IBVERBS_PRIVATE_\(.*\)/libefa-rdmav\1.so/'
}

# Prints the file name of the stock provider, if there is one. Ours is libefa.so.1.999.*.
stock_library() {
	for file in "$1"/libefa.so.1.*; do
		case $file in
		*.so.1.999.* | *.dpkg-* | *\;*) ;;
		*) [ ! -f "$file" ] || echo "${file##*/}" ;;
		esac
	done | sort -V | tail -n 1
}

symbol_versions() {
	LC_ALL=C grep -aoE 'EFA_[0-9]+\.[0-9]+' "$1" | sort -u
}

# Succeeds if our library, $2, can take the stock one's place, and otherwise says why not. The library itself stands
# aside on a libibverbs that it does not know. But a program that needs a symbol version which it lacks would not start.
can_replace_stock() {
	if [ -z "$(plugin_names "$1")" ]; then
		echo "libefa-rs: the stock provider stays in use, because $1/libibverbs.so.1 names no private ABI" >&2
		return 1
	fi
	stock_name=$(stock_library "$1")
	[ -n "$stock_name" ] || return 0
	lacking=$(symbol_versions "$1/$stock_name" | grep -Fvx "$(symbol_versions "$2")" | paste -sd ' ')
	if [ -n "$lacking" ]; then
		echo "libefa-rs: the stock provider stays in use, because it has $lacking and this version of libefa-rs has not" >&2
		return 1
	fi
}
